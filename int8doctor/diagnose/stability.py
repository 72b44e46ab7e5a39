"""How much TensorRT's ranges would move if calibration were repeated a little differently."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from int8doctor.data.samples import Batch
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.reference import spread
from int8doctor.evaluate.statistics import batch_histograms
from int8doctor.graph.network import Array
from int8doctor.quant.calibration import BINS, entropy_cut
from int8doctor.records.rule import RangeSpread
from int8doctor.records.scales import usable

_FEW_SAMPLES = 32
_MOST_BATCHES = 16
_CUT_STRIDE = 8
_CLIPPING_RATIO, _FEWEST_CLIPPING = 0.85, 0.1

Spreads = tuple[RangeSpread, ...]


def range_spreads(evaluator: Evaluator, peaks: Mapping[str, float], loses_accuracy: bool) -> tuple[Spreads, Spreads]:
    """The spreads between halves of the samples, and between batchings. Each is empty where it is no risk."""
    count, is_entropy = evaluator.samples.count, _is_entropy(evaluator, peaks)
    by_subset = count < _FEW_SAMPLES
    by_batching = is_entropy and (by_subset or loses_accuracy)
    tops = {
        name: top for name, top in peaks.items() if name in evaluator.reference.model.plan.by_tensor and usable(top)
    }
    if len(evaluator.samples) < 2 or not (tops and (by_subset or by_batching)):
        return (), ()

    segments = evaluator.segments(evaluator.reference.unquantized)

    def work(batch: Batch) -> Array:
        histograms = batch_histograms(segments.float_pass, batch, evaluator.samples.batch_size, tops)
        return np.array(list(histograms.values()), np.int32)

    indices = spread(len(evaluator.samples), _FEW_SAMPLES if by_subset else _MOST_BATCHES)
    by_tensor = np.stack(list(evaluator.each(work, indices, "Repeating calibration")), axis=1)
    subsets, batchings = [], []
    for (name, top), batches in zip(tops.items(), by_tensor, strict=True):
        if by_subset:
            halves = [_range(half, len(half), is_entropy) for half in (batches[::2], batches[1::2])]
            subsets.append(_spread(name, top, halves))
        if by_batching:
            orders = ((order, first) for order in (batches, batches[::-1]) for first in (1, 2, len(batches)))
            batchings.append(_spread(name, top, [_range(order, first, True) for order, first in orders]))
    return tuple(subsets), tuple(batchings)


def _is_entropy(evaluator: Evaluator, peaks: Mapping[str, float]) -> bool:
    """The header alone cannot tell, since trtexec wants that of entropy on every cache. Entropy also clips."""
    table, roundings = evaluator.reference.model.table, evaluator.reference.model.plan.roundings
    clipping = sum(r.quantizer.range < _CLIPPING_RATIO * peaks.get(r.tensor, 0) for r in roundings)
    return bool(table and (table.algorithm or "").startswith("Entropy")) and clipping >= _FEWEST_CLIPPING * len(
        roundings
    )


def _spread(tensor: str, top: float, in_bins: Sequence[float]) -> RangeSpread:
    return RangeSpread(tensor, min(in_bins) * top / BINS, max(in_bins) * top / BINS)


def _last_bin(counts: Array) -> int:
    return int(np.flatnonzero(counts).max(initial=0)) + 1


def _range(batches: Array, first_batch: int, is_entropy: bool) -> float:
    """In bins of the given histograms. TensorRT sizes its own on the first batch, then doubles it as needed."""
    counts = batches.sum(axis=0)
    highest, start = _last_bin(counts), _last_bin(batches[:first_batch].sum(axis=0))
    if not is_entropy:
        return highest
    grown = start * 2 ** math.ceil(math.log2(highest / start))
    # The spike of exact zeros must stay in the first bin.
    running = np.concatenate([[0, 0], np.cumsum(counts[1:])])
    rebinned = np.diff(np.interp(np.linspace(0, grown, BINS + 1), np.arange(BINS + 1), running))
    return min(entropy_cut(np.rint(rebinned), stride=_CUT_STRIDE) * grown / BINS, highest)
