"""The changes that `inspect` proposes, each tried in the simulation when the samples are real."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from int8doctor.diagnose.measurement import MOST_MENDED_ALONE, Measurement, at_peaks
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.metrics.scorer import worst_score
from int8doctor.quant.candidate import Candidate
from int8doctor.quant.float_layers import int8_readers
from int8doctor.quant.loaded import LoadedModel
from int8doctor.quant.placement import place
from int8doctor.records.comparison import OutputScore, Suspect
from int8doctor.records.report import Gain


@dataclass(frozen=True)
class Remedy:
    kind: Literal["some-ranges", "all-ranges", "float-layers"]
    candidate: Candidate
    gain: Gain | None
    """None on synthetic samples."""
    tensors: tuple[str, ...] = ()


def remedies(evaluator: Evaluator, measurement: Measurement) -> Iterator[Remedy]:
    model, comparison, correction = evaluator.reference.model, measurement.comparison, measurement.correction
    if comparison is None or not comparison.suspects:
        return
    scorer, batches = evaluator.scorer, list(measurement.trials)
    before = worst_score(scorer.scores(measurement.trials.values())) if scorer.judged else None

    def gain_of(candidate: Candidate, scores: Sequence[OutputScore] | None = None) -> Gain | None:
        if before is None:
            return None
        scores = scores or scorer.scores(evaluator.evaluate(candidate, batches, "Trying a fix"))
        after = next(score for score in scores if score.key == before.key)
        count = evaluator.reference.count(batches)
        return Gain(before.metric, before.value or 0, after.value or 0, count, candidate.int8_share)

    tried: list[Remedy] = []
    if correction:
        gain = gain_of(correction.candidate, correction.scores)
        yield Remedy(
            "all-ranges" if correction.is_total else "some-ranges", correction.candidate, gain, correction.faulty
        )
    elif any(suspect.cause == "clipping" for suspect in comparison.suspects):
        candidate = at_peaks(model.candidate, comparison.rounded, measurement.observations.peaks)
        tried.append(Remedy("all-ranges", candidate, gain_of(candidate)))
    if not (correction and correction.is_total) and (fallback := _suspects_in_float(model, comparison.suspects)):
        tried.append(Remedy("float-layers", fallback, gain_of(fallback)))
    yield from (remedy for remedy in tried if remedy.gain is None or remedy.gain.after > remedy.gain.before)


def _suspects_in_float(model: LoadedModel, suspects: Sequence[Suspect]) -> Candidate | None:
    if model.quantized or model.table is None:
        return None
    readers = int8_readers(model.layout, model.plan)
    by_weights = {suspect.layer for suspect in suspects if suspect.tensor is None}
    layers = {layer for layer in model.layout.layers if layer.name in by_weights}
    layers.update(*(readers[s.tensor] for s in suspects[:MOST_MENDED_ALONE] if s.tensor))
    return model.candidate.with_plan(place(model.layout, model.table, layers))
