"""`fix`: find a repair, prove it on held-out samples, and write it out."""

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
from int8doctor.files import guarded, write_output
from int8doctor.records.progress import Progress, no_progress
from int8doctor.records.repair import Fallback, FixReport
from int8doctor.repair.changes import changed_ranges, repaired_scales
from int8doctor.repair.hold_out import hold_out
from int8doctor.repair.repairing import find_repair
from int8doctor.repair.routes import int8_route
from int8doctor.repair.trials import Trials
from int8doctor.repair.verdict import judge
from int8doctor.report.json import to_json
from int8doctor.scales import format_cache, read_scales
from int8doctor.wording import listed

CACHE, QDQ_MODEL, PLAN = "calibration.cache", "model.qdq.onnx", "plan.json"


@guarded()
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
    loaded = evaluator.reference.model
    _refuse_unfit(evaluator, model)

    choice, held_out = hold_out(evaluator)
    trials, route = Trials(evaluator, choice), int8_route(evaluator, choice, settings.percentile)
    repair = find_repair(route, trials, held_out, lambda candidate: 1 - candidate.int8_share, settings.min_int8_share)
    best, candidate = repair.best.attempt, repair.best.candidate

    fallback = fallback_of(candidate.layout, best.unheld_plan, candidate.plan, best.peaks, target)
    header, notes = header_for(target, loaded.table)
    conversion = write_qdq(evaluator, candidate.plan, best.peaks, out / QDQ_MODEL, settings.fp16)
    write_output(out / CACHE, format_cache(repaired_scales(loaded, best), header))
    written_recipes = recipes(fallback, file_name(model), target, cache_route=not loaded.quantized)
    for recipe in written_recipes:
        write_output(out / recipe.filename, recipe.text)

    changes = changed_ranges(loaded, best)
    verdict, summary = judge(repair, changes, fallback)
    weakest = repair.goal.weakest(repair.best.outcome)
    words: list[str | Path] = ["fix", model, *filter(None, [scales]), "--out", out]
    report = FixReport(
        verdict=verdict,
        summary=summary,
        metric=weakest[1],
        goal=repair.goal.scores[weakest],
        choice_samples=evaluator.reference.count(trials.batches),
        held_out_samples=held_out.count,
        before=repair.before,
        after=repair.after,
        int8_share_before=round(loaded.plan.int8_share(loaded.layout.layers), 6),
        int8_share=conversion.int8_share,
        ranges=changes,
        fallback=fallback,
        minimal=repair.best.minimal,
        trade_off=repair.trade_off,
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
            report,
            evaluator,
            held_out.batches,
            model=model,
            cache=out / CACHE,
            qdq_model=out / QDQ_MODEL,
            target=target,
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
