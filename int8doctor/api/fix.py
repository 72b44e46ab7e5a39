"""`fix`: find a repair, prove it on held-out samples, and write it out."""

import math
from collections.abc import Sequence
from pathlib import Path

from int8doctor.api.engines import confirm_on_engine
from int8doctor.api.loading import prepare, protect_inputs, require_data, require_folder, sample_notes
from int8doctor.api.provenance import RUNNING_LIBRARIES, digests, file_name, provenance
from int8doctor.backends.tensorrt import require_tensorrt
from int8doctor.config import Settings, checked
from int8doctor.deploy.headers import header_for
from int8doctor.deploy.pins import fallback_of
from int8doctor.deploy.recipes import recipes
from int8doctor.deploy.target import resolve_target
from int8doctor.device.log import read_log
from int8doctor.errors import InputError
from int8doctor.evaluate.conversion import write_qdq
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.files import write_output
from int8doctor.metrics.scorer import against_goal
from int8doctor.quant.loaded import LoadedModel
from int8doctor.quant.placement import place
from int8doctor.quant.plan import Plan
from int8doctor.records.comparison import OutputScore
from int8doctor.records.progress import Progress, no_progress
from int8doctor.records.repair import Fallback, FixReport, RangeChange
from int8doctor.repair.cure import Cure
from int8doctor.repair.range_sets import GIVEN, Ranges, as_table
from int8doctor.report.json import to_json
from int8doctor.scales import format_cache, read_scales
from int8doctor.wording import counted, listed, percent, score_text

CACHE, QDQ_MODEL, PLAN = "calibration.cache", "model.qdq.onnx", "plan.json"
_HOLD_OUT_EVERY = 4


def fix(
    model: Path | str,
    scales: Path | str | None,
    out: Path | str,
    settings: Settings,
    *,
    progress: Progress = no_progress,
) -> FixReport:
    """Repair a float model's scales, or a Q/DQ model, and write the result into the folder `out`."""
    model, scales, out, settings = Path(model), Path(scales) if scales else None, Path(out), checked(settings)
    require_data(settings, "fix")
    if settings.backend == "tensorrt":
        require_tensorrt()
    require_folder(out)
    target = resolve_target(settings, read_log(settings.log) if settings.log else None)
    names = [CACHE, QDQ_MODEL, PLAN, *(recipe.filename for recipe in recipes(Fallback(), "", target))]
    protect_inputs((out / name for name in names), [model, scales], settings)
    evaluator = prepare(model, read_scales(scales) if scales else None, settings, progress)
    loaded, layout = evaluator.reference.model, evaluator.reference.model.layout
    _refuse_unfit(evaluator, model)

    held_out = range(min(_HOLD_OUT_EVERY, len(evaluator.samples)) - 1, len(evaluator.samples), _HOLD_OUT_EVERY)
    cure = Cure(evaluator, [index for index in range(len(evaluator.samples)) if index not in held_out], settings)
    best = cure.best
    before = _held_out_scores(evaluator, cure, loaded.plan, held_out) if loaded.table else ()
    after = _held_out_scores(evaluator, cure, best.plan, held_out)
    weakest = best.scores[cure.goal.weakest(best)]
    met = cure.goal.is_met(best) and all(score.status != "fail" for score in after)

    fallback = fallback_of(layout, place(layout, as_table(best.ranges)), best.plan, cure.peaks, target)
    header, notes = header_for(target, loaded.table)
    conversion = write_qdq(evaluator, best.plan, cure.peaks, out / QDQ_MODEL, settings.fp16)
    write_output(out / CACHE, format_cache(_repaired_scales(loaded, best.ranges), header))
    written_recipes = recipes(fallback, file_name(model), target, cache_route=not loaded.quantized)
    for recipe in written_recipes:
        write_output(out / recipe.filename, recipe.text)

    changes = _changes(loaded, best.ranges, best.plan)
    goal = cure.goal.scores[weakest.key]
    words: list[str | Path] = ["fix", model, *filter(None, [scales]), "--out", out]
    report = FixReport(
        verdict="pass" if met else "fail",
        summary=_summary(met, weakest, goal, after, changes, fallback, conversion.int8_share),
        metric=weakest.metric,
        goal=goal,
        choice_samples=cure.sample_count,
        held_out_samples=evaluator.reference.count(held_out),
        before=before,
        after=after,
        int8_share_before=round(loaded.plan.int8_share(layout.layers), 6),
        int8_share=conversion.int8_share,
        ranges=changes,
        fallback=fallback,
        minimal=cure.minimal,
        trade_off=cure.trade_off(),
        recipes=written_recipes,
        written=(CACHE, QDQ_MODEL, PLAN, *(recipe.filename for recipe in written_recipes)),
        notes=(*_notes(evaluator, fallback, settings.fp16), *([] if loaded.quantized else notes), *conversion.notes),
        provenance=provenance(
            words, digests({"model": model, "scales": scales}, settings), settings, RUNNING_LIBRARIES
        ),
    )
    write_output(out / PLAN, to_json(report))  # now, so that a failed build leaves a whole simulated fix
    if settings.backend == "tensorrt":
        report = confirm_on_engine(
            report, evaluator, held_out, model=model, cache=out / CACHE, qdq_model=out / QDQ_MODEL, target=target
        )
        write_output(out / PLAN, to_json(report))
    return report


def _refuse_unfit(evaluator: Evaluator, model: Path) -> None:
    if any(problem.kind in ("operator", "activation-axis") for problem in evaluator.reference.model.qdq_problems):
        raise InputError(f"{model.name} is quantized in a way that cannot be undone; give `fix` the float model")
    if not any(group.macs for group in evaluator.reference.layout.layers):
        raise InputError(f"{model.name} has no convolution or matrix multiply to run in INT8")
    if len(evaluator.samples) < 2:
        raise InputError("`fix` chooses on some samples and checks on others, so one batch is too few; give more")


def _held_out_scores(evaluator: Evaluator, cure: Cure, plan: Plan, batches: Sequence[int]) -> tuple[OutputScore, ...]:
    scores = evaluator.scorer.scores(
        evaluator.evaluate(evaluator.reference.unquantized.with_plan(plan), batches, "Checking on held-out samples")
    )
    return tuple(against_goal(score, cure.goal.scores.get(score.key, score.threshold)) for score in scores)


def _repaired_scales(loaded: LoadedModel, ranges: Ranges) -> dict[str, float]:
    """Entries that we know nothing of stay, unless the whole file was another model's."""
    table = None if loaded.quantized or loaded.scales_are_foreign else loaded.table
    return {**(table.scales if table else {}), **as_table(ranges).scales}


def _changes(loaded: LoadedModel, ranges: Ranges, plan: Plan) -> tuple[RangeChange, ...]:
    """Rounded tensors first, then by how far each range moved."""
    changes = []
    for name, choice in ranges.items():
        old = loaded.table.range(name) if loaded.table else None
        if choice.method != GIVEN and (name in plan.by_tensor or not loaded.quantized):
            changes.append(
                RangeChange(name, old if old is not None and math.isfinite(old) else None, choice.range, choice.method)
            )

    def importance(change: RangeChange) -> tuple[bool, float]:
        moved = abs(math.log(change.after / change.before)) if change.before and change.before > 0 else math.inf
        return change.tensor in plan.by_tensor, moved

    return tuple(sorted(changes, key=importance, reverse=True))


def _summary(
    met: bool,
    weakest: OutputScore,
    goal: float,
    after: Sequence[OutputScore],
    changes: Sequence[RangeChange],
    fallback: Fallback,
    int8_share: float,
) -> str:
    done = [f"{counted(len(changes), 'range')} changed"] if changes else []
    done += [f"{counted(len(fallback.layers), 'layer')} in float"] if fallback.layers else []
    steps = " and ".join(done) or "no change"
    share = f"{percent(int8_share)} of the work in INT8"
    if met:
        held = "; the held-out samples fall a little short" if any(s.status == "doubtful" for s in after) else ""
        return f"{weakest.metric} meets the goal of {goal:g} with {steps}, and {share}{held}"
    if (weakest.value or 0) >= goal:
        return (
            f"the goal of {goal:g} was met on the samples that the search used, but not on the held-out ones; "
            "give more samples, or use quantization-aware training (QAT)"
        )
    return (
        f"the goal of {goal:g} is out of reach: {weakest.metric} gets to {score_text(weakest.value or 0)} with "
        f"{steps}, and {share}; use quantization-aware training (QAT), or lower --min-score or --min-int8-share"
    )


def _notes(evaluator: Evaluator, fallback: Fallback, fp16: bool) -> list[str]:
    notes = sample_notes(evaluator)
    if evaluator.reference.model.scales_are_foreign:
        notes.append("The given scales were another model's, so none of their entries was kept.")
    if any(layer.precision == "fp16" for layer in fallback.layers) and not fp16:
        notes.append(f"A strongly typed build runs the float layers of {QDQ_MODEL} in FP32; --fp16 types them FP16.")
    if evaluator.reference.left_out:
        notes.append(
            f"Scores are for what goes into {listed(evaluator.reference.left_out)}; later layers were not checked."
        )
    return notes
