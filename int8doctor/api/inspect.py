"""`inspect`: gather the evidence, run the rules and decide."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import structs

from int8doctor.api.provenance import RUNNING_LIBRARIES, digests, provenance
from int8doctor.checks.gate import changes_since, failures
from int8doctor.checks.loader import load_rules
from int8doctor.checks.runner import check_ignores, run_rules
from int8doctor.config import Settings, checked
from int8doctor.data.declared import declared_preprocessing
from int8doctor.deploy.target import resolve_target
from int8doctor.device.layer_info import read_layer_info
from int8doctor.device.log import read_log
from int8doctor.diagnose.examination import Examination
from int8doctor.errors import InputError
from int8doctor.files import open_input
from int8doctor.records.preprocessing import implied_by
from int8doctor.records.progress import Progress, no_progress
from int8doctor.records.report import Report, ScaleSummary
from int8doctor.records.rule import Evidence
from int8doctor.records.scales import ScaleTable, reported, usable
from int8doctor.report.json import load_report
from int8doctor.scales import guess_input, read_scales

_MODEL_SUFFIXES = (".onnx", ".engine", ".plan", ".trt", ".etlt", ".tlt", ".pt", ".pth")


def inspect(
    model: Path | str | None = None,
    scales: Path | str | None = None,
    settings: Settings | None = None,
    *,
    progress: Progress = no_progress,
) -> Report:
    """Diagnose a model and its scales. Either may be left out, and a lone file may be of either kind."""
    settings = checked(settings)
    _check_options(settings)
    rules = load_rules(settings.rules_dir)
    check_ignores(settings.ignore, rules)
    baseline = _read_baseline(settings.baseline) if settings.baseline else None
    model_path, scales_path, table = _sort_out(Path(model) if model else None, Path(scales) if scales else None)
    evidence = _from_files(table, settings)
    with ThreadPoolExecutor(1) as aside:  # a core is idle while the libraries load
        files = aside.submit(digests, {"model": model_path, "scales": scales_path}, settings)
        examination = _examine(model_path, scales_path, evidence, settings, progress)
    evidence = examination.evidence
    outcome = run_rules(rules, evidence, examination.absent, settings.ignore)
    libraries = RUNNING_LIBRARIES if evidence.observations else ("numpy", "onnx") if model_path else ()
    report = Report(
        verdict="pass",
        scales=_summary(evidence),
        findings=outcome.findings,
        skipped=(*examination.skipped, *outcome.skipped),
        comparison=evidence.comparison,
        checked=outcome.ran,
        suggestions=examination.suggestions,
        device=evidence.device,
        provenance=provenance(
            ["inspect", *filter(None, (model_path, scales_path))], files.result(), settings, libraries
        ),
    )
    if baseline and settings.baseline:
        report = structs.replace(report, baseline=changes_since(baseline, settings.baseline.name, report))
    reasons = failures(report, settings)
    return structs.replace(report, verdict="fail" if reasons else "pass", verdict_reasons=reasons)


def _check_options(settings: Settings) -> None:
    if settings.max_accuracy_drop is not None and not settings.labels:
        raise InputError("--max-accuracy-drop needs the true classes; add --labels")
    if settings.static and (settings.device_outputs or settings.backend == "tensorrt"):
        raise InputError("--static runs no model, so it cannot compare one with a device; leave it out")


def _read_baseline(path: Path) -> Report:
    report = load_report(path)
    if not isinstance(report, Report):
        raise InputError(f"{path.name} is a report of `{report.kind}`; a baseline comes from `inspect --json`")
    return report


def _sort_out(first: Path | None, second: Path | None) -> tuple[Path | None, Path | None, ScaleTable | None]:
    """The model's path, the scale file's path, and its table."""
    if second or first is None:
        return first, second, read_scales(second) if second else None
    with open_input(first, "file") as stream:
        start = stream.read(2)
    # A model begins with the tag of its IR version, and that is not zero.
    if start.startswith(b"\x08") and start != b"\x08\x00":
        return first, None, None
    try:
        return None, first, read_scales(first)
    except InputError:
        if first.suffix.lower() not in _MODEL_SUFFIXES:
            raise
        return first, None, None


def _from_files(table: ScaleTable | None, settings: Settings) -> Evidence:
    log = read_log(settings.log) if settings.log else None
    return Evidence(
        scales=table,
        preprocessing=declared_preprocessing(settings),
        target=resolve_target(settings, log),
        log=log,
        engine=read_layer_info(settings.layer_info) if settings.layer_info else log.engine if log else None,
        min_score=settings.min_score,
        max_accuracy_drop=settings.max_accuracy_drop,
        min_int8_share=settings.min_int8_share,
    )


def _examine(
    model: Path | None, scales: Path | None, evidence: Evidence, settings: Settings, progress: Progress
) -> Examination:
    if model is None:
        return _without_model(evidence, settings)
    if settings.device_outputs or settings.backend == "tensorrt":
        from int8doctor.api.on_device import examine_on_device

        return examine_on_device(model, scales, evidence, settings, progress)
    from int8doctor.api.examining import examine

    return examine(model, scales, evidence, settings, progress)


def _without_model(evidence: Evidence, settings: Settings) -> Examination:
    if not (evidence.scales or evidence.log or evidence.engine):
        raise InputError("there is nothing to inspect; give a model, a scale file, --log or --layer-info")
    if settings.data or settings.device_outputs or settings.reference or settings.backend == "tensorrt":
        raise InputError("samples and devices need a model to run; give the ONNX file before the scale file")
    evidence = structs.replace(evidence, scales_input=guess_input(evidence.scales) if evidence.scales else None)
    return Examination.not_run(evidence, "no model was given")


def _summary(evidence: Evidence) -> ScaleSummary:
    table = evidence.scales
    if table is None:
        return ScaleSummary(format=None, count=0)
    size = table.range(evidence.scales_input) if evidence.scales_input else None
    size = reported(size) if size is not None and usable(size) else None
    takes_images = evidence.model is None or any(spec.image_layout for spec in evidence.model.inputs)
    implied = implied_by(size) if size and takes_images else None
    return ScaleSummary(
        format=table.format,
        count=len(table.scales),
        header=table.header,
        input=evidence.scales_input,
        input_range=size,
        implied_preprocessing=implied.description if implied else None,
    )
