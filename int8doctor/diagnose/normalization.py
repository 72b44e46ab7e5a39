"""What the model's inner values say about how its input should be normalized."""

import math
from collections.abc import Mapping

import numpy as np

from int8doctor.data.samples import Batch
from int8doctor.diagnose.bench import Bench, spread
from int8doctor.diagnose.noise import peak
from int8doctor.graph.network import Array
from int8doctor.graph.plan import Plan
from int8doctor.records.scales import usable

_BATCHES = 4
_SIGN_BATCHES = 4
_FEWEST_RANGES = 8
_BETTER_FIT = 0.7
_AFFINE = ("BatchNormalization", "Mul", "Add")


def first_layer_std(bench: Bench) -> float | None:
    """The mean per-channel deviation after BatchNorm and before the activation; None for other models."""
    network = bench.layout.network
    is_image = any(spec.image_layout for spec in network.inputs)
    group = next((group for group in bench.layout.groups if group.macs), None)
    if not is_image or group is None or group.head.op != "Conv":
        return None
    tensor = group.head.id
    for node in group.nodes[1:]:
        if node.op not in _AFFINE or network.data_inputs(node) != (tensor,):
            break
        tensor = node.id
    # These make any scale of input right.
    if any(reader.op.endswith("Normalization") for reader in network.consumers[tensor]):
        return None
    run = bench.whole(Plan(), [tensor])
    batches = spread(len(bench.samples), _BATCHES)
    deviations = bench.each(
        lambda batch: run(batch.feed)[tensor].std(axis=(2, 3)).mean(), batches, "Checking the input"
    )
    deviation = float(np.mean(list(deviations)))
    return deviation if math.isfinite(deviation) else None


def other_unit_range(bench: Bench, peaks: Mapping[str, float]) -> str | None:
    """Names the other of 0..1 and -1..1 if the inner ranges fit it far better than they fit the samples."""
    subject, name = bench.subject, bench.subject.main_input
    is_image = any(spec.image_layout for spec in bench.layout.network.inputs)
    if not (name and is_image and subject.table and bench.samples.kind == "user"):
        return None
    if not all(0.9 < (size or 0) < 1.1 for size in (subject.input_range(name), peaks.get(name))):
        return None
    ranges = {t: size for t in peaks if t != name and (size := subject.table.range(t)) and usable(size)}
    if len(ranges) < _FEWEST_RANGES:
        return None
    batches = spread(len(bench.samples), _SIGN_BATCHES)
    is_signed = any(bench.samples.batch(index).feed[name].min() < -0.1 for index in batches)
    run = bench.watched

    def both_peaks(batch: Batch) -> Array:
        pixels = batch.feed[name]
        feeds = (batch.feed, {**batch.feed, name: (pixels + 1) / 2 if is_signed else pixels * 2 - 1})
        return np.array([[peak(values[t]) for t in ranges] for values in map(run, feeds)])

    reached = np.max(list(bench.each(both_peaks, batches, "Checking the input")), axis=0)
    misfits = np.log(np.array(list(ranges.values())) / np.maximum(reached, 1e-12))
    # Methods and sample counts shift all ratios alike, so only their scatter tells.
    as_given, other = np.abs(misfits - np.median(misfits, axis=1, keepdims=True)).mean(axis=1)
    if not other < _BETTER_FIT * as_given:
        return None
    return "0..1 pixels" if is_signed else "-1..1 pixels"
