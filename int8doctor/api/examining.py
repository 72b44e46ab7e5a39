"""The part of `inspect` that reads the model."""

from pathlib import Path

from msgspec import structs

from int8doctor.api.provenance import SAMPLE_OPTIONS, command_line, shown_path
from int8doctor.config import Settings
from int8doctor.diagnose.examination import Examination
from int8doctor.quant.loaded import load_model
from int8doctor.records.progress import Progress
from int8doctor.records.rule import Evidence


def examine(
    model: Path, scales: Path | None, evidence: Evidence, settings: Settings, progress: Progress
) -> Examination:
    subject = load_model(model, evidence.scales, settings, evidence.engine if settings.layer_info else None)
    evidence = structs.replace(
        evidence,
        model=subject.facts(),
        scales=subject.table,
        scales_input=subject.scaled_tensor(subject.main_input) if subject.main_input else None,
        scales_overridden=subject.quantized and scales is not None,
    )
    if settings.static:
        return Examination.not_run(evidence, "--static runs no model")

    from int8doctor.api.measuring import measure
    from int8doctor.repair.suggestions import Commands

    words: list[str | Path] = ["fix", model, *([scales] if scales else []), "--out", "fixed"]
    with_data = settings if settings.data else structs.replace(settings, data=Path("SAMPLES"))
    fix = command_line(words, with_data, (*SAMPLE_OPTIONS, "reference", "task", "min_score", "gpu", "trt_version"))
    # trtexec reads nothing but caches.
    cache = shown_path(scales) if scales and subject.table and subject.table.format == "tensorrt-cache" else None
    return measure(subject, evidence, settings, Commands(shown_path(model), cache, fix), progress)
