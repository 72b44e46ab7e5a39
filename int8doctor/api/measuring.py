"""The part of `inspect` that runs the model."""

from msgspec import structs

from int8doctor.config import Settings
from int8doctor.diagnose.examination import Examination
from int8doctor.diagnose.layerwise import compare_layers
from int8doctor.diagnose.normalization import first_layer_std
from int8doctor.diagnose.stability import range_spreads
from int8doctor.errors import InputError
from int8doctor.evaluate.evaluator import Bench, NothingToRun, samples_for, spread
from int8doctor.quant.loaded import LoadedModel
from int8doctor.records.comparison import Comparison, SampleSet
from int8doctor.records.progress import Progress
from int8doctor.records.report import Skipped
from int8doctor.records.rule import Evidence, Observations
from int8doctor.repair.suggestions import Adviser, Commands
from int8doctor.wording import listed

_FEWEST_TRIALS, _MOST_TRIALS = 16, 320
"""A suggested fix is tried on an eighth of the batches within these bounds, and on more for a small model."""


def measure(
    subject: LoadedModel, evidence: Evidence, settings: Settings, commands: Commands, progress: Progress
) -> Examination:
    samples = samples_for(subject, settings)
    plan = subject.plan if subject.plan.roundings or subject.plan.weights or subject.reference else None
    try:
        bench = Bench(subject, samples, settings, progress)
        trials = spread(len(samples), bench.affordable(max(_FEWEST_TRIALS, len(samples) // 8), _MOST_TRIALS))
        bench.keep_outputs(trials)
        peaks, tallies = bench.survey(plan, range(len(samples)))
    except NothingToRun as error:
        return Examination.not_run(evidence, str(error))
    observations = Observations(
        sample_kind=samples.kind,
        sample_count=samples.count,
        from_images=samples.from_images,
        peaks=peaks,
        problems=samples.problems(),
        first_layer_std=first_layer_std(bench),
    )
    if plan is None:
        reason = "the scales put no layer in INT8" if subject.table else "there are no scales to simulate"
        reason = "integer operators cannot be simulated; give --reference" if subject.quantized else reason
        return Examination.not_run(structs.replace(evidence, observations=observations), reason)

    bench.release_whole_runs()
    sample_set = SampleSet(samples.kind, samples.count, samples.description)
    outputs = bench.scorer.scores(tallies)
    if settings.max_accuracy_drop is not None and all(score.fp32_accuracy is None for score in outputs):
        raise InputError(
            "--max-accuracy-drop needs an output with one class for each sample; try --task classification"
        )
    loses_accuracy = any(score.falls_short or score.drops_more_than(settings.max_accuracy_drop) for score in outputs)
    layerwise = compare_layers(bench, plan, peaks, sample_set, loses_accuracy)
    comparison = Comparison(
        source="simulated",
        samples=sample_set,
        rounded=tuple(entry.tensor for entry in layerwise.ranges),
        outputs=outputs,
        first_divergent=layerwise.first_divergent,
        suspects=layerwise.suspects,
        layers=layerwise.layers,
        ranges=layerwise.ranges,
        int8_share=round(plan.int8_share(subject.layout.layers), 6),
        notes=(*subject.notes, *layerwise.notes, *_left_out_notes(bench)),
    )
    if samples.kind == "user":
        by_subset, by_batching = range_spreads(bench, peaks, loses_accuracy)
        observations = structs.replace(observations, by_subset=by_subset, by_batching=by_batching)
    bench.release_segments()
    adviser = Adviser(bench, comparison, peaks, {index: tallies[index] for index in trials})
    suggestions = adviser.suggest(commands, evidence.target)
    evidence = structs.replace(evidence, observations=observations, comparison=comparison, corrected=adviser.corrected)
    skipped = tuple(Skipped("comparison past plugins", note, optional=True) for note in _left_out_notes(bench))
    return Examination(evidence, skipped=skipped, suggestions=suggestions)


def _left_out_notes(bench: Bench) -> list[str]:
    if not bench.left_out:
        return []
    return [f"Left out: {listed(bench.left_out)}, and all that follows. What goes into it is judged as an output."]
