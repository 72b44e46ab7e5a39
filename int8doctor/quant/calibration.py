"""Choosing a range from a histogram of magnitudes."""

from dataclasses import dataclass

import numpy as np

from int8doctor.config import Method
from int8doctor.graph.network import Array, Network
from int8doctor.records.scales import STEPS

BINS = 2048
_LEVELS = STEPS + 1
"""Also the lowest cut, so no method goes below a sixteenth of the peak."""
_MOST_CLIPPED = 0.02
_DEEP_CUT, _MOST_CLIPPED_DEEPLY = BINS // 8, 0.001
_ALL_ZERO_RANGE = 1.0
"""Any positive range keeps zeros exact, and this one leaves room if the tensor wakes up later."""


@dataclass(frozen=True, eq=False)
class Distribution:
    top: float
    counts: Array
    """`BINS` equal bins from zero to `top`. Empty when only the peak was gathered."""

    def clipped_share(self, size: float) -> float:
        """Of the values past the first bin, the share beyond this range."""
        first = max(1, int(np.ceil(size / self.top * BINS))) if size < self.top else BINS
        return float(self.counts[first:].sum() / max(self.counts[1:].sum(), 1))


def choose_range(distribution: Distribution, method: Method, percentile: float = 99.99) -> float:
    top, counts = distribution.top, distribution.counts.astype(np.float64)
    if top < 1e-30:
        return _ALL_ZERO_RANGE
    if method == "minmax" or not counts.size:
        return top
    lowest = _lowest_safe_cut(counts)
    if method == "entropy":
        return (entropy_cut(counts, lowest) + 0.5) * top / BINS
    if method == "mse":
        return max(_least_squares_cut(counts), lowest) * top / BINS
    return max(_cut_leaving(counts, 1 - percentile / 100), lowest) * top / BINS


def _cut_leaving(counts: Array, share: float) -> int:
    """The fewest bins that leave at most this share of the counts beyond them."""
    return min(int(np.searchsorted(np.cumsum(counts), counts.sum() * (1 - share))) + 1, BINS)


def _lowest_safe_cut(counts: Array) -> int:
    """A spike in the histogram, as flat image borders make, can lure entropy into clipping most of a tensor."""
    nonzero = np.concatenate([[0], counts[1:]])
    deep = min(_cut_leaving(nonzero, _MOST_CLIPPED_DEEPLY), _DEEP_CUT)
    return max(_LEVELS, deep, _cut_leaving(nonzero, _MOST_CLIPPED))


def _running(values: Array) -> Array:
    return np.concatenate([[0], np.cumsum(values)])


def _x_log_x(values: Array) -> Array:
    return values * np.log(np.maximum(values, 1))


def entropy_cut(histogram: Array, lowest: int = _LEVELS, stride: int = 1) -> int:
    """How many bins to keep so that 128 levels lose the least information, by KL divergence.

    P is the kept bins with the tail added to the last. Q spreads each level's count evenly over its
    occupied bins. Q is constant within a level, so running sums give every cut's divergence at once.
    """
    counts = histogram.astype(np.float64)
    counts[0] = counts[1]  # exact zeros, as after a ReLU, would outweigh everything
    mass, occupied, information = _running(counts), _running(counts > 0), _running(_x_log_x(counts))
    cuts = np.arange(BINS, lowest - 1, -stride)
    edges = -(-cuts[:, None] * np.arange(_LEVELS + 1) // _LEVELS)
    level_mass, level_bins = np.diff(mass[edges]), np.diff(occupied[edges])
    log_q = np.log(np.maximum(level_mass, 1) / np.maximum(level_bins, 1))
    last, tail = counts[cuts - 1], mass[-1] - mass[cuts]
    p_log_p = information[cuts - 1] + _x_log_x(last + tail)
    p_log_q = (level_mass * log_q).sum(axis=1) + tail * log_q[:, -1]
    total = max(mass[-1], 1)
    divergence = (p_log_p - p_log_q) / total + np.log(np.maximum(mass[cuts], 1) / total)
    divergence[(last == 0) & (tail > 0)] = np.inf  # P has mass where Q has none
    return int(cuts[divergence.argmin()])


def _least_squares_cut(counts: Array) -> int:
    centres = np.arange(BINS) + 0.5
    cuts = np.arange(_LEVELS, BINS + 1)
    beyond = [(sums := _running(counts * centres**power))[-1] - sums[cuts] for power in range(3)]
    clipping = beyond[2] - 2 * cuts * beyond[1] + cuts**2 * beyond[0]
    rounding = (counts[1:].sum() - beyond[0]) * (cuts / STEPS) ** 2 / 12
    return int(cuts[(clipping + rounding).argmin()])


def share_through_pools(network: Network, ranges: dict[str, float]) -> None:
    """Give a pool's output its input's range, as TensorRT's own caches do and as DLA demands."""
    for node in network.nodes:
        if node.op in ("MaxPool", "AveragePool") and node.id in ranges and node.inputs[0] in ranges:
            ranges[node.id] = ranges[node.inputs[0]]
