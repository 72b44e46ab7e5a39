"""A subject made ready to run: its samples, its judges and its FP32 reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from msgspec import structs

from int8doctor.backends.segments import Segments
from int8doctor.backends.sessions import can_run
from int8doctor.backends.whole import WholeRun
from int8doctor.backends.workers import in_parallel
from int8doctor.config import Settings
from int8doctor.data.declared import declared_preprocessing
from int8doctor.data.load import load_samples
from int8doctor.data.samples import Batch, Samples
from int8doctor.data.synthetic import synthetic_samples
from int8doctor.errors import InputError
from int8doctor.graph.fusion import FusedLayer
from int8doctor.graph.layout import lay_out
from int8doctor.graph.network import Array, Network, Tensors
from int8doctor.graph.plugins import upstream_of_plugins
from int8doctor.metrics.noise import peak
from int8doctor.metrics.scorer import Scorer, Tally, per_sample
from int8doctor.metrics.tasks import choose_judges
from int8doctor.quant.loaded import LoadedModel
from int8doctor.quant.plan import Plan
from int8doctor.records.preprocessing import implied_by
from int8doctor.records.progress import Progress
from int8doctor.records.scales import usable
from int8doctor.wording import listed

Result = TypeVar("Result")
Run = Callable[[Tensors], dict[str, Array]]

_AFFORDABLE_MACS = 6e9
_MACS_PER_CALL = 2e6
"""Running a group at all takes about as long as this much work."""
_KEPT_OUTPUT_BYTES = 96 << 20
_LARGEST_INPUT_RANGE = 1e6


class NothingToRun(InputError):
    """No part of the model can be compared."""


def samples_for(subject: LoadedModel, settings: Settings) -> Samples:
    """The user's samples, or synthetic ones that follow the declared or implied preprocessing."""
    inputs = subject.layout.network.inputs
    found = {spec.name: subject.input_range(spec.name) for spec in inputs}
    ranges = {name: size for name, size in found.items() if size and usable(size) and size < _LARGEST_INPUT_RANGE}
    implied = implied_by(ranges[subject.main_input]) if subject.main_input in ranges else None
    if settings.data:
        return load_samples(inputs, settings, implied)
    if settings.labels:
        raise InputError("--labels needs the samples that they belong to; add --data")
    return synthetic_samples(inputs, declared_preprocessing(settings) or implied, ranges)


def spread(total: int, count: int) -> list[int]:
    """`count` indices, evenly apart, since folders of samples are often sorted by class."""
    count = min(total, count)
    return [index * total // count for index in range(count)]


class Bench:
    def __init__(self, subject: LoadedModel, samples: Samples, settings: Settings, progress: Progress) -> None:
        self.subject, self.samples, self.settings, self.progress = subject, samples, settings, progress
        network, stops = upstream_of_plugins(subject.layout.network, can_run)
        self.left_out = tuple(subject.layout.network.layer_names[node] for node in stops)
        self.outputs = tuple(name for name in network.outputs if name in network.varying and name in network.producer)
        if not self.outputs:
            cause = f"onnxruntime cannot run {listed(self.left_out)}" if stops else "no output depends on an input"
            raise NothingToRun(f"nothing can be compared: {cause}")
        self.layout = lay_out(network, subject.plan.by_tensor) if stops else subject.layout
        self._kept: dict[int, dict[str, Array]] = {}
        self._to_keep: frozenset[int] = frozenset()

    def whole(self, plan: Plan, tensors: Sequence[str] = ()) -> WholeRun:
        return WholeRun(self.layout.network, plan, self.settings.provider, tensors or self.outputs)

    @cached_property
    def segments(self) -> Segments:
        return Segments(self.layout, self.settings.provider)

    @cached_property
    def watched(self) -> WholeRun:
        """The float network, giving its outputs, and enough of each tensor between groups to know its peak."""
        network = self.layout.network
        maps = {name for group in self.layout.layers if _is_rectified_map(group, network) for name in group.outputs}
        tensors = list(dict.fromkeys([*self.layout.boundaries(), *self.outputs]))
        return WholeRun(network, Plan(), self.settings.provider, tensors, maps.difference(self.outputs))

    @cached_property
    def _external_reference(self) -> Run | None:
        if self.subject.reference is None:
            return None
        ours = self.layout.network
        theirs, _ = upstream_of_plugins(self.subject.reference, can_run)
        inputs = _paired([spec.name for spec in theirs.inputs], [spec.name for spec in ours.inputs], "inputs")
        outputs = _paired(self.outputs, theirs.outputs, "outputs")
        specs = {spec.name: spec for spec in ours.inputs}
        resized = tuple(structs.replace(specs[source], name=name) for name, source in inputs.items())
        run = WholeRun(replace(theirs, inputs=resized), Plan(), self.settings.provider)

        def reference(feed: Tensors) -> dict[str, Array]:
            results = run({name: feed[source] for name, source in inputs.items()})
            return {name: results[source] for name, source in outputs.items()}

        return reference

    @cached_property
    def scorer(self) -> Scorer:
        batch = self.samples.batch(0)
        with np.errstate(all="ignore"):
            outputs = self.fp32_outputs(batch)
            sample, inputs = per_sample(outputs, batch)[0], per_sample(batch.feed, batch)[0]
            judges = choose_judges(sample, inputs, self.settings.task, self.samples.labels is not None)
        if not judges:
            raise NothingToRun("nothing can be compared: every output is empty on the first sample")
        return Scorer(judges, self.samples.labels, self.settings.min_score, self.samples.kind == "user")

    def keep_outputs(self, indices: Sequence[int]) -> None:
        """Remember the FP32 outputs of these batches, as far as a fixed budget allows."""
        size = sum(values.nbytes for values in self.fp32_outputs(self.samples.batch(0)).values())
        self._to_keep = frozenset(indices[: _KEPT_OUTPUT_BYTES // max(size, 1)])

    def fp32_outputs(self, batch: Batch, watched: Tensors | None = None) -> dict[str, Array]:
        if batch.start in self._kept:
            return self._kept[batch.start]
        if self._external_reference:
            outputs = self._external_reference(batch.feed)
        else:
            values = watched or self.watched(batch.feed)
            outputs = {name: values[name] for name in self.outputs}
        index = batch.start // self.samples.batch_size
        if index == 0 or index in self._to_keep:
            self._kept[batch.start] = outputs
        return outputs

    def affordable(self, fewest: int, most: int, passes: int = 1) -> int:
        """How often to repeat something that costs about this many passes: more often, the smaller the model."""
        macs = sum(group.macs + _MACS_PER_CALL for group in self.layout.layers)
        return min(max(int(_AFFORDABLE_MACS / max(macs * passes, 1)), fewest), most)

    def each(self, work: Callable[[Batch], Result], indices: Sequence[int], stage: str) -> Iterator[Result]:
        return in_parallel(lambda index: work(self.samples.batch(index)), indices, stage, self.progress)

    def evaluate(self, plan: Plan, indices: Sequence[int], stage: str) -> list[Tally]:
        scorer, run = self.scorer, self.whole(plan)
        return list(self.each(lambda b: scorer.tally(b, self.fp32_outputs(b), run(b.feed)), indices, stage))

    def survey(self, plan: Plan | None, indices: Sequence[int]) -> tuple[dict[str, float], list[Tally]]:
        """Every boundary's FP32 peak, and the plan's tallies if there is a plan, in one pass."""
        names, watched = self.layout.boundaries(), self.watched
        scorer, run = (self.scorer, self.whole(plan)) if plan else (None, None)

        def work(batch: Batch) -> tuple[Array, Tally | None]:
            values = watched(batch.feed)
            peaks = np.array([peak(values[name]) for name in names])
            reference = self.fp32_outputs(batch, values)
            del values
            return peaks, scorer.tally(batch, reference, run(batch.feed)) if scorer and run else None

        highest, tallies = np.full(len(names), np.nan), []
        for peaks, tally in self.each(work, indices, "Running the samples"):
            np.fmax(highest, peaks, out=highest)
            tallies += [] if tally is None else [tally]
        return dict(zip(names, highest.tolist(), strict=True)), tallies

    def release_whole_runs(self) -> None:
        """Each session holds a copy of the weights."""
        self.__dict__.pop("watched", None)

    def release_segments(self) -> None:
        self.__dict__.pop("segments", None)


def _is_rectified_map(group: FusedLayer, network: Network) -> bool:
    """A convolution whose output cannot be negative, so that its maximum is its peak."""
    last = group.nodes[-1]
    floor = last.attribute("min") if len(last.inputs) < 2 else network.constants.get(last.inputs[1])
    clips_at_zero = last.op == "Clip" and floor is not None and bool(floor >= 0)
    return group.head.op == "Conv" and (last.op == "Relu" or clips_at_zero)


def _paired(wanted: Sequence[str], offered: Sequence[str], what: str) -> dict[str, str]:
    """By name where the names agree, otherwise by position."""
    if set(wanted) <= set(offered):
        return {name: name for name in wanted}
    if len(wanted) != len(offered):
        raise InputError(f"the reference has other {what} than the model; give the model that was quantized")
    return dict(zip(wanted, offered, strict=True))
