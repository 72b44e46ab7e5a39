"""The part of `diff` that needs the model."""

from pathlib import Path

from msgspec import structs

from int8doctor.config import Settings
from int8doctor.diagnose.probes import measure_impacts
from int8doctor.errors import InputError
from int8doctor.evaluate.evaluator import Bench, samples_for, spread
from int8doctor.metrics.noise import decibels
from int8doctor.quant.loaded import load_model
from int8doctor.quant.placement import place
from int8doctor.records.progress import Progress
from int8doctor.records.repair import DiffReport
from int8doctor.records.scales import ScaleTable
from int8doctor.wording import counted

_IMPACT_BATCHES = 4
_MOST_MEASURED = 100


def weigh(
    report: DiffReport, model: Path, old: ScaleTable, new: ScaleTable, settings: Settings, progress: Progress
) -> tuple[DiffReport, str | None]:
    """The report with the changes that matter first, and the model's main input."""
    subject = load_model(model, old, settings)
    if subject.quantized:
        raise InputError(f"{model.name} is already quantized, so scale files do not apply; give the float model")
    plans = subject.plan, place(subject.layout, new)
    changes = [structs.replace(c, rounded=any(c.tensor in plan.by_tensor for plan in plans)) for c in report.changed]
    changes.sort(key=lambda change: not change.rounded)
    if settings.data is None:
        return structs.replace(report, changed=tuple(changes)), subject.main_input

    bench = Bench(subject, samples_for(subject, settings), settings, progress)
    everything = range(len(bench.samples))
    bench.keep_outputs(everything)
    before, after = (bench.scorer.scores(bench.evaluate(plan, everything, "Scoring")) for plan in plans)
    runnable = set(bench.layout.boundaries())
    measured = [change for change in changes if change.rounded and change.tensor in runnable][:_MOST_MEASURED]
    batches = spread(len(bench.samples), _IMPACT_BATCHES)
    alone = [plan.only([change.tensor]) for change in measured for plan in plans]
    impacts = measure_impacts(bench, alone, batches, "Measuring each change").max(axis=1).reshape(-1, 2).tolist()
    ranked = [
        structs.replace(change, before_impact_sqnr_db=decibels(first), after_impact_sqnr_db=decibels(second))
        for change, (first, second) in sorted(
            zip(measured, impacts, strict=True), key=lambda p: -abs(p[1][1] - p[1][0])
        )
    ]
    note = (
        f"Scores are simulated on {counted(bench.samples.count, 'sample')}, and the impact of "
        f"{counted(len(ranked), 'rounded tensor')} on {bench.samples.subset(batches).count}."
    )
    rest = [change for change in changes if change not in measured]
    weighed = structs.replace(
        report,
        changed=(*ranked, *rest),
        ranked_by="impact",
        before=before,
        after=after,
        notes=(*report.notes, note),
    )
    return weighed, subject.main_input
