"""Everything that running a model shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from int8doctor.diagnose.layerwise import RangeFault, compare_layers
from int8doctor.diagnose.non_finite import find_non_finite
from int8doctor.diagnose.normalization import first_layer_std
from int8doctor.diagnose.stability import range_spreads
from int8doctor.errors import InputError
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.reference import Reference, spread
from int8doctor.metrics.scorer import Tally
from int8doctor.quant.candidate import Candidate
from int8doctor.quant.loaded import LoadedModel
from int8doctor.records.comparison import RANGE_FAULTS, Comparison, OutputScore, SampleSet
from int8doctor.records.rule import Observations
from int8doctor.records.scales import usable
from int8doctor.wording import listed

MOST_MENDED_ALONE = 5
_FEWEST_TRIALS, _MOST_TRIALS = 16, 320
"""A change is tried on an eighth of the batches within these bounds, and on more for a small model."""


@dataclass(frozen=True)
class Correction:
    """The model with its faulty ranges set to their peaks."""

    faulty: tuple[str, ...]
    is_total: bool
    """Behind a wrong input range, or among many wrong ones, even those that escaped notice are set."""
    candidate: Candidate
    scores: tuple[OutputScore, ...] | None


@dataclass(frozen=True)
class Measurement:
    observations: Observations
    comparison: Comparison | None = None
    why_not_compared: str = ""
    trials: Mapping[int, Tally] = field(default_factory=dict)
    """The batches on which changes are tried, with the model's own tallies."""
    correction: Correction | None = None


def measure(evaluator: Evaluator, range_fault: RangeFault) -> Measurement:
    model, samples = evaluator.reference.model, evaluator.samples
    if not model.is_simulated:
        return Measurement(_observe(evaluator), why_not_compared=_why_not_compared(model))

    tallies = evaluator.evaluate(model.candidate, range(len(samples)), "Scoring the samples")
    observations = _observe(evaluator, tallies)
    outputs, most_drop = evaluator.scorer.scores(tallies), evaluator.scoring.max_accuracy_drop
    if most_drop is not None and all(score.fp32_accuracy is None for score in outputs):
        raise InputError(
            "--max-accuracy-drop needs an output with one class for each sample; try --task classification"
        )
    loses_accuracy = any(score.falls_short or score.drops_more_than(most_drop) for score in outputs)
    loses_accuracy &= not evaluator.fp32_not_finite  # then no layer's rounding is to blame
    sample_set = SampleSet(samples.kind, samples.count, samples.description)
    layerwise = compare_layers(evaluator, observations.peaks, sample_set, range_fault, loses_accuracy)
    comparison = Comparison(
        source="simulated",
        samples=sample_set,
        rounded=tuple(entry.tensor for entry in layerwise.ranges),
        outputs=outputs,
        first_divergent=layerwise.first_divergent,
        suspects=layerwise.suspects,
        layers=layerwise.layers,
        ranges=layerwise.ranges,
        int8_share=model.candidate.int8_share,
        notes=(
            *model.notes,
            *layerwise.notes,
            *left_out_notes(evaluator.reference),
            *_stand_in_notes(evaluator.reference),
        ),
        formats={name: round(share, 6) for name, share in model.plan.format_shares(model.layout.layers).items()},
        worst_samples=evaluator.scorer.worst_samples(tallies) if evaluator.scorer.judged else (),
    )
    if samples.kind == "user":
        by_subset, by_batching = range_spreads(evaluator, observations.peaks)
        observations = structs.replace(observations, by_subset=by_subset, by_batching=by_batching)
    # An accuracy such as mAP moves by a point or two between small sets of samples.
    fewest = (
        _MOST_TRIALS if any(score.accuracy and score.task != "classification" for score in outputs) else _FEWEST_TRIALS
    )
    count = evaluator.affordable(max(fewest, len(samples) // 8), _MOST_TRIALS)
    trials = {index: tallies[index] for index in spread(len(samples), count)}
    return Measurement(
        observations, comparison, "", trials, _correct(evaluator, comparison, observations, list(trials))
    )


def _observe(evaluator: Evaluator, tallies: Sequence[Tally] = ()) -> Observations:
    samples, peaks = evaluator.samples, evaluator.peaks()
    return Observations(
        sample_kind=samples.kind,
        sample_count=samples.count,
        from_images=samples.from_images,
        peaks=peaks,
        problems=samples.problems(),
        first_layer_std=first_layer_std(evaluator),
        non_finite=find_non_finite(evaluator, evaluator.reference.model.candidate, tallies),
    )


def _why_not_compared(model: LoadedModel) -> str:
    if model.quantized:
        return "integer operators cannot be simulated; give --reference"
    return "the scales put no layer in INT8" if model.table else "there are no scales to simulate"


def at_peaks(candidate: Candidate, tensors: tuple[str, ...], peaks: Mapping[str, float]) -> Candidate:
    return candidate.with_plan(candidate.plan.with_ranges({n: peaks[n] for n in tensors if usable(peaks[n])}))


def _correct(evaluator: Evaluator, comparison: Comparison, seen: Observations, batches: list[int]) -> Correction | None:
    model = evaluator.reference.model
    faulty = tuple(s.tensor for s in comparison.suspects if s.tensor and s.cause in RANGE_FAULTS)
    if not faulty:
        return None
    is_total = len(faulty) > MOST_MENDED_ALONE or model.main_input in faulty
    candidate = at_peaks(model.candidate, comparison.rounded if is_total else faulty, seen.peaks)
    scorer = evaluator.scorer
    scores = scorer.scores(evaluator.evaluate(candidate, batches, "Correcting ranges")) if scorer.judged else None
    return Correction(faulty, is_total, candidate, scores)


def _stand_in_notes(reference: Reference) -> list[str]:
    return [
        f"`{output}` is no plain tensor of a fixed size, so it is scored through {listed(behind)}."
        for output, behind in reference.stand_ins.items()
        if behind
    ]


def unscored_outputs(evaluator: Evaluator) -> dict[str, str]:
    """Those that no metric looks at, though the user did not ask to ignore them; and why."""
    reference, first = evaluator.reference, evaluator.fp32_outputs(evaluator.reference.batch(0))
    scored = {metric.output for metric in evaluator.scorer.metrics}
    empty = [name for name, values in first.items() if not values.size and name not in scored]
    return {name: "it is empty in these samples" for name in empty if evaluator.scoring.tasks.get(name) != "ignore"} | {
        name: "it is no tensor, and none lies behind it" for name, behind in reference.stand_ins.items() if not behind
    }


def left_out_notes(reference: Reference) -> list[str]:
    if not reference.left_out:
        return []
    return [f"Left out: {listed(reference.left_out)}, and all that follows. What goes into it is judged as an output."]
