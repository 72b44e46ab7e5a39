"""Running and scoring candidates. The evaluator owns every session, and frees those not in use."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from int8doctor.backends.integer_kernels import is_exact_here, on_integer_kernels
from int8doctor.backends.memory import release_memory
from int8doctor.backends.segments import Segments
from int8doctor.backends.slices import Slices
from int8doctor.backends.whole import WholeRun
from int8doctor.backends.workers import in_parallel
from int8doctor.data.samples import Batch, Samples
from int8doctor.evaluate.float_runs import Run, external_run, sample_run, watching_run
from int8doctor.evaluate.reference import Kept, NothingToRun, Reference, spread
from int8doctor.graph.hazards import hiding_places
from int8doctor.graph.layout import Layout
from int8doctor.graph.network import Array, size_of
from int8doctor.metrics.context import Scoring, TaskContext
from int8doctor.metrics.noise import peak, relative
from int8doctor.metrics.padding import real_tokens, without_padding
from int8doctor.metrics.scorer import Scorer, Tally, is_broken, per_sample
from int8doctor.metrics.tasks import choose_metrics
from int8doctor.quant.candidate import Candidate
from int8doctor.quant.plan import Plan
from int8doctor.records.progress import Progress

Result = TypeVar("Result")

_AFFORDABLE_MACS = 6e9
_MACS_PER_CALL = 2e6
"""Running a layer at all takes about as long as this much work."""
_INTEGER_KERNEL_MACS = 5e7
_KEPT_PASSES = ("float passes",)
_KEPT_ACTIVATION_BYTES = 160 << 20
_FEWEST_PILOTS = 32
_RUNNING = "Running the samples"


class Evaluator:
    def __init__(self, reference: Reference, scoring: Scoring, provider: str, progress: Progress) -> None:
        self.reference, self.samples, self.scoring = reference, reference.samples, scoring
        self.provider, self.progress = provider, progress
        self._sessions: dict[Hashable, Any] = {}
        self._lock = Lock()
        self._chooser: Evaluator | None = None
        self._peaks = np.full(len(reference.layout.boundaries()), np.nan)
        self._watched: set[int] = set()
        self.fp32_not_finite: set[int] = set()
        """The batches seen so far in which the float model made NaN, or gave infinity."""

    def affordable(self, fewest: int, most: int, passes: int = 1) -> int:
        """How often to repeat something that costs about this many passes: more often, the smaller the model."""
        macs = sum(layer.macs + _MACS_PER_CALL for layer in self.reference.layout.layers)
        return min(max(int(_AFFORDABLE_MACS / max(macs * passes, 1)), fewest), most)

    def each(self, work: Callable[[Batch], Result], batches: Sequence[int], stage: str) -> Iterator[Result]:
        return in_parallel(lambda index: work(self.reference.batch(index)), batches, stage, self.progress)

    def run(self, candidate: Candidate, tensors: Sequence[str] = ()) -> Run:
        """The whole candidate as one session, which gives these tensors, or else the outputs."""
        self._free(lambda key: isinstance(key, tuple))
        layout = self.reference.comparable(candidate)
        network, plan = layout.network, candidate.plan
        if tensors and network.producer.keys().isdisjoint(tensors):  # onnxruntime refuses a model without nodes
            return lambda feed: {name: feed[name] for name in tensors}
        is_worth_it = plan.weights and sum(layer.macs for layer in layout.layers) >= _INTEGER_KERNEL_MACS
        if is_worth_it and self.provider == "cpu" and is_exact_here():
            network, plan = on_integer_kernels(layout, plan)
        return WholeRun(network, plan, self.provider, tensors or self.reference.outputs)

    def segments(self, candidate: Candidate) -> Segments:
        """The candidate's network as one session for each layer."""
        key = "segments", candidate.layout
        self._free(lambda other: other not in (key, _KEPT_PASSES) or key not in self._sessions)
        return self._session(key, lambda: Segments(self.reference.comparable(candidate), self.provider))

    def float_pass(self, segments: Segments, batch: Batch) -> dict[str, Array]:
        """The FP32 value of every tensor between layers. A few batches' are kept for as long as the segments are."""
        kept: Kept[dict[str, Array]] = self._session(_KEPT_PASSES, lambda: Kept(_KEPT_ACTIVATION_BYTES))
        if (values := kept.get(batch.start)) is None:
            values = segments.float_pass(batch.feed)
            if (size := size_of(values)) <= kept.budget:
                kept.offer(batch.start, values, size)
        return values

    def slices(self, layout: Layout, tensors: Sequence[str]) -> Slices:
        """For more FP32 tensors than should be held at once."""
        self._free(lambda key: True)
        return Slices(layout, tensors, self.provider)

    def _session(self, key: Hashable, make: Callable[[], Result]) -> Result:
        with self._lock:
            if key not in self._sessions:
                self._sessions[key] = make()
            return self._sessions[key]

    def _free(self, is_done: Callable[[Hashable], bool]) -> None:
        """Each session holds a copy of the weights, so whole runs and segments take turns."""
        self._sessions = {key: session for key, session in self._sessions.items() if not is_done(key)}
        release_memory(self.reference.layout.network)

    def fp32_outputs(self, batch: Batch) -> dict[str, Array]:
        reference, index = self.reference, self.reference.index_of(batch)
        if (outputs := reference.kept_outputs.get(index)) is None:
            external = reference.model.reference
            outputs = {} if external and index in self._watched else self._watch(batch)
            if external:
                parts = external, reference.layout.network, reference.outputs, self.provider
                outputs = self._session("external", lambda: external_run(*parts))(batch.feed)
            reference.kept_outputs.offer(index, outputs, size_of(outputs))
        return outputs

    def _watch(self, batch: Batch) -> dict[str, Array]:
        layout, outputs, index = self.reference.layout, self.reference.outputs, self.reference.index_of(batch)
        values = self._session("watching", lambda: watching_run(layout, outputs, self.provider))(batch.feed)
        if index not in self._watched:
            real = real_tokens(batch.feed)
            peaks = [peak(without_padding(values[name], real)) for name in layout.boundaries()]
            with self._lock:
                np.fmax(self._peaks, peaks, out=self._peaks)
                self._watched.add(index)
                if np.isnan(peaks).any() or any(is_broken(values[name]) for name in outputs):
                    self.fp32_not_finite.add(index)
        # They are kept, and would stop onnxruntime from giving back the memory around them.
        return {name: copy(values[name]) for name in outputs}

    def peaks(self) -> dict[str, float]:
        """The largest FP32 magnitude of each tensor between layers, over all samples."""
        if unseen := [index for index in range(len(self.samples)) if index not in self._watched]:
            for _ in self.each(self.fp32_outputs, unseen, _RUNNING):
                pass
        return dict(zip(self.reference.layout.boundaries(), self._peaks.tolist(), strict=True))

    @cached_property
    def scorer(self) -> Scorer:
        with np.errstate(all="ignore"):
            context = replace((self._chooser or self)._task_context(), samples=self.samples)
            if not (metrics := choose_metrics(context)):
                raise NothingToRun("nothing can be compared: every output is empty")
            return Scorer(metrics, context)

    def _task_context(self) -> TaskContext:
        """From all samples, or as many as can be kept."""
        reference, first = self.reference, self.reference.batch(0)
        whole = {**first.feed, **self.fp32_outputs(first)}
        by_outputs = reference.kept_outputs.budget // max(size_of(whole) - size_of(first.feed), 1)
        by_inputs = reference.kept_batches.budget // max(size_of(first.feed), 1)
        pilots = spread(len(self.samples), max(1, min(by_outputs, max(by_inputs, _FEWEST_PILOTS))))
        batches = self.each(lambda batch: per_sample(self.fp32_outputs(batch), batch), pilots, _RUNNING)
        part = per_sample(whole, first)[0]
        return TaskContext(
            outputs=[sample for batch in batches for sample in batch],
            inputs={name: part[name] for name in first.feed},
            batched=frozenset(name for name, values in part.items() if values.ndim < whole[name].ndim),
            network=reference.model.layout.network,
            samples=self.samples,
            asked=self.scoring,
            computing=lambda name: sample_run(self.run(reference.unquantized, [name]), name, first.feed),
        )

    def on(self, samples: Samples) -> "Evaluator":
        """For other samples and their labels, with the metrics that were chosen here."""
        reference = Reference(self.reference.model, samples, self.reference.keep_selections)
        other = Evaluator(reference, self.scoring, self.provider, self.progress)
        other._chooser = self
        self._free(lambda key: True)
        return other

    def evaluate(self, candidate: Candidate, batches: Sequence[int], stage: str) -> list[Tally]:
        scorer, kept = self.scorer, self.reference.kept_outputs
        kept.make_room(batches)
        if all(kept.get(index) is not None for index in batches):
            self._free(lambda key: True)
        hidden = hiding_places(self.reference.comparable(candidate).network, candidate.plan.by_tensor)
        run = self.run(candidate, list(dict.fromkeys([*self.reference.outputs, *hidden])))

        def work(batch: Batch) -> Tally:
            fp32, values = self.fp32_outputs(batch), run(batch.feed)
            is_finite = not any([*map(is_broken, (values.pop(n) for n in hidden if n not in fp32))])
            is_finite &= self.reference.index_of(batch) not in self.fp32_not_finite
            return scorer.tally(batch, fp32, values, is_finite)

        return list(self.each(work, batches, stage))

    def impacts(self, candidate: Candidate, plans: Sequence[Plan], batches: Sequence[int], stage: str) -> Array:
        """Plans by metrics: noise over signal at the output, when each plan alone is applied to the network."""
        totals = self.energies(candidate, plans, batches, stage)
        return relative(totals[..., 1], totals[..., 0])

    def energies(self, candidate: Candidate, plans: Sequence[Plan], batches: Sequence[int], stage: str) -> Array:
        """The signal and the noise behind each impact. Unlike ratios, they can be added to those of other batches."""
        scorer = self.scorer
        if not (plans and batches):
            return np.zeros((len(plans), len(scorer.metrics), 2))
        segments = self.segments(candidate)

        def work(batch: Batch) -> list[Array]:
            fp32 = self.float_pass(segments, batch)
            exact = {name: fp32[name] for name in self.reference.outputs}
            return [scorer.energies(batch, exact, segments.outputs(plan, fp32)) for plan in plans]

        return np.sum(list(self.each(work, batches, stage)), axis=0)
