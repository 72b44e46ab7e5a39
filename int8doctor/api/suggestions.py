"""Remedies in words, each with a command to paste."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from int8doctor.api.deploying import cache_build_command, traits_of
from int8doctor.api.provenance import SAMPLE_OPTIONS, command_line, shown_path
from int8doctor.config import Settings
from int8doctor.deploy.pins import fallback_of
from int8doctor.diagnose.measurement import Measurement
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.quant.placement import place
from int8doctor.records.device import Target
from int8doctor.records.report import Suggestion
from int8doctor.records.scales import TRTEXEC_ALGORITHM
from int8doctor.repair.remedies import Remedy, remedies
from int8doctor.wording import counted, listed, percent

_REPEATED_OPTIONS = (*SAMPLE_OPTIONS, "reference", "task", "min_score", "gpu", "dla", "trt_version")


@dataclass(frozen=True)
class Invocation:
    """What the user ran, which a suggested command repeats."""

    model: Path
    scales: Path | None
    settings: Settings
    target: Target | None

    def fix_command(self) -> str:
        words: list[str | Path] = ["fix", self.model, *filter(None, [self.scales]), "--out", "fixed"]
        settings = structs.replace(self.settings, data=self.settings.data or Path("SAMPLES"))
        return command_line(words, settings, _REPEATED_OPTIONS)


def suggest(evaluator: Evaluator, measurement: Measurement, invocation: Invocation) -> tuple[Suggestion, ...]:
    if not (measurement.comparison and measurement.comparison.suspects):
        return ()
    found: list[Suggestion] = []
    for remedy in remedies(evaluator, measurement):
        if remedy.kind == "float-layers":
            found += _float_layers(remedy, evaluator, measurement.observations.peaks, invocation)
        else:
            found.append(_better_ranges(remedy, invocation))
    return tuple(found) or (Suggestion(title="search for a repair", command=invocation.fix_command()),)


def _better_ranges(remedy: Remedy, invocation: Invocation) -> Suggestion:
    few = remedy.kind == "some-ranges"
    return Suggestion(
        title=f"correct the range of {listed(remedy.tensors)}" if few else "calibrate again with min-max ranges",
        detail="This sets each range to the peak of its values, and moves no layer out of INT8.",
        command=invocation.fix_command(),
        gain=remedy.gain,
    )


def _float_layers(
    remedy: Remedy, evaluator: Evaluator, peaks: Mapping[str, float], invocation: Invocation
) -> Iterator[Suggestion]:
    model = evaluator.reference.model
    assert model.table
    fallback = fallback_of(
        model.layout, place(model.layout, model.table), remedy.candidate.plan, peaks, invocation.target
    )
    if not fallback.layers:
        return
    names = [layer.layer for layer in fallback.layers]
    precisions = " and ".join(sorted({layer.precision.upper() for layer in fallback.layers}))
    share = percent(sum(layer.macs_share for layer in fallback.layers))
    detail = f"They read the suspect tensors or hold the suspect weights, and do {share} of the work."
    command = None
    if invocation.scales and model.table.format == "tensorrt-cache":  # trtexec reads nothing else
        files = shown_path(invocation.model), shown_path(invocation.scales)
        command = cache_build_command(
            fallback, *files, invocation.target, traits_of(evaluator, remedy.candidate, peaks)
        )
        if command and model.table.algorithm != TRTEXEC_ALGORITHM:
            detail += " First give the cache an `EntropyCalibration2` header, or trtexec ignores it."
    title = f"run {counted(len(names), 'layer')} in {precisions}: {listed(names)}"
    yield Suggestion(title=title, detail=detail, command=command or invocation.fix_command(), gain=remedy.gain)
