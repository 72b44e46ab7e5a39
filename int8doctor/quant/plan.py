"""What is rounded to INT8, and how. Caches, other tables and Q/DQ models all become a `Plan`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from int8doctor.graph.fusion import FusedLayer
from int8doctor.graph.network import Array, Network, Node, channel_peaks, output_axis
from int8doctor.records.scales import STEPS, usable

NETWORK_OUTPUT = ""
"""The reader that stands for a network's output, beside the ids of nodes."""

# A scale that is zero, negative, infinite or NaN destroys its tensor. This one does so without
# spreading NaN, which would hide the layer at fault.
_DESTROYING_SCALE = np.float32(1e30)


@dataclass(frozen=True)
class Quantizer:
    """One scale for a whole tensor. `low` and `high` count steps from the zero point."""

    scale: float
    low: int = -STEPS - 1
    high: int = STEPS

    @property
    def steps(self) -> int:
        return max(self.high, -self.low - 1)

    @property
    def range(self) -> float:
        return self.scale * self.steps

    @property
    def step(self) -> np.float32:
        """The scale as the simulation applies it."""
        return np.float32(self.scale) if usable(self.scale) and self.scale < 1e30 else _DESTROYING_SCALE

    def round(self, values: Array) -> Array:
        """Quantize and dequantize, with ties to even."""
        steps = np.asarray(values / self.step)
        np.rint(steps, out=steps)
        np.clip(steps, self.low, self.high, out=steps)
        steps *= self.step
        return steps


@dataclass(frozen=True)
class Rounding:
    tensor: str
    quantizer: Quantizer
    readers: frozenset[str]
    """The ids of the nodes that see the rounded values."""


@dataclass(frozen=True, eq=False)
class Plan:
    roundings: tuple[Rounding, ...] = ()
    weights: Mapping[str, Array | None] = field(default_factory=dict)
    """By node id: the rounded weights that a Q/DQ model gives, or None for TensorRT's own rounding."""
    int8: frozenset[str] = frozenset()
    """The ids of the nodes that compute in INT8."""

    @cached_property
    def by_tensor(self) -> dict[str, list[Rounding]]:
        found: dict[str, list[Rounding]] = {}
        for rounding in self.roundings:
            found.setdefault(rounding.tensor, []).append(rounding)
        return found

    def quantizer(self, tensor: str, reader: str) -> Quantizer | None:
        return next((r.quantizer for r in self.by_tensor.get(tensor, ()) if reader in r.readers), None)

    def only(self, tensors: Iterable[str] = (), weights: Iterable[str] = ()) -> "Plan":
        """The plan that rounds just these tensors and these nodes' weights."""
        roundings = tuple(rounding for name in tensors for rounding in self.by_tensor.get(name, ()))
        return Plan(roundings, {node: self.weights[node] for node in weights if node in self.weights})

    def with_ranges(self, ranges: Mapping[str, float]) -> "Plan":
        """The same placement, with symmetric quantizers of these ranges."""
        roundings = tuple(
            replace(r, quantizer=Quantizer(ranges[r.tensor] / STEPS)) if r.tensor in ranges else r
            for r in self.roundings
        )
        return replace(self, roundings=roundings)

    def rounded_weights(self, network: Network, node: Node) -> Array:
        given = self.weights[node.id]
        return round_weights(node, network.constants[node.inputs[1]]) if given is None else given

    def int8_share(self, layers: Collection[FusedLayer]) -> float:
        total = sum(layer.macs for layer in layers)
        return sum(layer.macs for layer in layers if layer.head.id in self.int8) / total if total else 0.0


def weight_scales(node: Node, weights: Array) -> Array:
    """One scale for each output channel; all-zero channels get one that TensorRT accepts."""
    scales = channel_peaks(weights, output_axis(node, weights)) / np.float32(STEPS)
    return np.where(scales >= np.finfo(np.float32).tiny, scales, np.float32(1))


def along_axis(values: Array, axis: int, rank: int) -> Array:
    """Per-channel values, shaped to broadcast."""
    return values.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def round_weights(node: Node, weights: Array) -> Array:
    """Folding BatchNorm multiplies a channel and its scale alike, so it need not be done first."""
    scales = along_axis(weight_scales(node, weights), output_axis(node, weights), weights.ndim)
    steps = weights / scales
    np.rint(steps, out=steps)
    steps *= scales
    return steps
