"""An engine that does little or none of its work in INT8."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from int8doctor import Evidence, Finding, NotChecked, Rule
from int8doctor.rulekit import Engine, EngineLayer, ModelFacts, Precision, counted, listed, percent

LABELS: dict[Precision, str] = {"int8": "INT8", "fp16": "FP16", "fp32": "FP32", "other": "other types"}


class Work(NamedTuple):
    """A weighted layer, and how much it counts."""

    name: str
    precision: Precision
    amount: int


def check(evidence: Evidence) -> Iterator[Finding]:
    engine = evidence.engine
    if engine is None:
        return
    if not engine.has_precisions:
        raise NotChecked(
            "the layer info has only names; build with `trtexec --profilingVerbosity=detailed` and export it again"
        )
    by_macs = _by_macs(engine, evidence.model) if evidence.model else []
    work = by_macs or _by_count(evidence, engine)
    share = sum(item.amount for item in work if item.precision == "int8") / sum(item.amount for item in work)
    in_int8 = sum(item.precision == "int8" for item in work)
    measure = f"{in_int8:,} of its {counted(len(work), 'weighted layer')}"
    if by_macs:
        measure = f"{percent(share)} of its multiply-accumulates"
    floats = [item for item in sorted(work, key=lambda item: -item.amount) if item.precision != "int8"]
    notes = [_tally(engine)]
    for precision, label in LABELS.items():
        if names := [item.name for item in floats if item.precision == precision]:
            notes.append(f"weighted layers in {label}: {listed(names)}")

    required = evidence.min_int8_share
    if share >= (RULE.thresholds["warning_share"] if required is None else required):
        yield RULE.finding(
            f"the engine runs {measure} in INT8",
            "nothing to change; `--min-int8-share` turns this figure into a gate",
            severity="note",
            notes=notes,
        )
        return
    if required is not None:
        notes.insert(0, f"the INT8 share is {percent(share)}, and `--min-int8-share` asks for {percent(required)}")
    yield RULE.finding(
        f"the engine runs only {measure} in INT8" if share else "the engine runs no weighted layer in INT8",
        _advice(evidence),
        severity="error" if required is not None or share < RULE.thresholds["error_share"] else "warning",
        nodes=[item.name for item in floats],
        notes=notes,
    )


def _trusted_precision(layer: EngineLayer, has_qdq: bool) -> Precision | None:
    """A compiled region with a float border may still run Q/DQ pairs inside."""
    return None if layer.opaque and has_qdq and layer.precision != "int8" else layer.precision


def _by_macs(engine: Engine, model: ModelFacts) -> list[Work]:
    """Empty when the engine's names do not account for most of the model's work."""
    position = {node: index for index, group in enumerate(model.groups) for node in group.nodes}
    precisions: dict[int, Precision] = {}
    # Where the engine fuses less than the model's group, the weighted part decides.
    for layer in sorted(engine.layers, key=lambda layer: (not layer.weighted, not layer.opaque)):
        precision = _trusted_precision(layer, model.quantized)
        found = [position[node] for node in layer.nodes if node in position]
        if precision and found and (layer.weighted or layer.opaque):
            # A region's name gives only its first and last node.
            for index in range(min(found), max(found) + 1) if layer.opaque else found:
                precisions.setdefault(index, precision)
    work = [
        Work(group.name, precisions[index], group.macs)
        for index, group in enumerate(model.groups)
        if group.macs and index in precisions
    ]
    needed = RULE.thresholds["matched_share"] * sum(group.macs for group in model.groups)
    return work if sum(item.amount for item in work) >= needed else []


def _by_count(evidence: Evidence, engine: Engine) -> list[Work]:
    has_qdq = bool(evidence.model and evidence.model.quantized)
    weighted = [layer for layer in engine.layers if layer.weighted and layer.precision]
    regions = [layer for layer in engine.layers if layer.opaque]
    hides_int8 = any(_trusted_precision(layer, has_qdq) in ("int8", None) for layer in regions)
    if hides_int8 and not (weighted and all(layer.precision == "int8" for layer in weighted)):
        raise NotChecked(
            "the engine's work is inside compiled ForeignNode regions, which do not list their layers; "
            "pass the model that it was built from, or a verbose log of a DLA build"
        )
    if not weighted and not regions:
        raise NotChecked("the engine has no convolution or matrix multiply of known precision")
    return [Work(_own_name(layer), layer.precision, 1) for layer in weighted or regions if layer.precision]


def _own_name(layer: EngineLayer) -> str:
    return layer.nodes[0] if layer.nodes and not layer.opaque else layer.name


def _tally(engine: Engine) -> str:
    counts = Counter(layer.precision for layer in engine.layers if layer.nodes or layer.weighted)
    parts = [f"{counts[precision]:,} in {label}" for precision, label in LABELS.items() if counts[precision]]
    return f"engine layers, reformats aside: {', '.join(parts) or 'none'}"


def _advice(evidence: Evidence) -> str:
    log, model = evidence.log, evidence.model
    if log and log.event("trtexec") and not (log.event("int8-requested") or log.event("explicit-quantization")):
        return "the build never asked for INT8; pass `--int8 --calib=CACHE`, or build a Q/DQ model"
    if evidence.target and evidence.target.fast_int8 is False:
        return "this GPU has no INT8 arithmetic; build in a float type, or deploy on another GPU"
    if model and model.quantized:
        return "put Q/DQ pairs on both the data and the weights of the layers that stayed in float"
    if model and model.transformer:
        return "calibration leaves transformers in float; build the Q/DQ model from `int8doctor convert`"
    return (
        "give every tensor a range; if none is missing, TensorRT timed float as faster, and the Q/DQ model "
        "from `int8doctor convert` makes INT8 binding"
    )


RULE = Rule(
    name="engine-not-int8",
    severity="error",
    summary="the engine barely uses INT8",
    needs=("engine",),
    check=check,
    detects="An engine, from `--layer-info`, a verbose log or the TensorRT back end, whose convolutions and "
    "matrix multiplies mostly run in float. They are weighed by multiply-accumulates when the model is "
    "given and its names match, and counted otherwise. `--min-int8-share` replaces the default limits. A "
    "healthy engine gets a note that lists its precisions.",
    why="With a cache, INT8 is only a permission. TensorRT keeps a layer in float when a range is missing, "
    "when it has no INT8 kernel, or when float timed faster. Such an engine gains no speed, and its "
    "accuracy says nothing about the ranges.",
    remedy="Check that the build enables INT8 and that its log reports no missing ranges on activations. "
    "For transformers, or to make INT8 binding, build a Q/DQ model from `int8doctor convert`.",
    thresholds={"error_share": 0.1, "warning_share": 0.5, "matched_share": 0.8},
    rank=55,
)
