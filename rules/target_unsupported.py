"""A GPU, DLA or TensorRT version that cannot run the engine as planned."""

import math
from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule
from int8doctor.rulekit import STEPS, BuildLog, ModelFacts, ScaleTable, Target, counted, listed, number, usable

# Below each compute capability: the first release without it, and the last line that has it.
DROPPED = (((6, 0), (8, 6), "8.5"), ((7, 0), (10, 0), "8.6"), ((7, 1), (10, 5), "10.4"))
DLA_CAPABILITIES = ((7, 2), (8, 7))
DLA_ALGORITHM = "EntropyCalibration2"
FP16_ON_DLA = ("Sigmoid", "Tanh")
FAILURE_CAUSES = (
    "scales-not-found",
    "cache-rejected",
    "calibration-failed",
    "no-calibration-data",
    "uniformly-zero",
    "range-assertion",
    "bias-assertion",
)


def check(evidence: Evidence) -> Iterator[Finding]:
    target = evidence.target
    if target is None:
        return
    log = evidence.log or BuildLog()
    scales = evidence.scales if evidence.scales and evidence.scales.format != "qdq" else None
    if dropped := _dropped_gpu(target, log):
        yield dropped
    if target.fast_int8 is False:
        yield _no_int8(target)
    elif target.fast_fp16 is False:
        yield _no_fp16(target, log)
    if scales and target.trt_version and target.trt_version[0] >= RULE.thresholds["qdq_only_major"]:
        yield RULE.finding(
            f"TensorRT {target.trt_version[0]} cannot read a calibration cache or any other scale file",
            "run `int8doctor convert MODEL SCALES -o model.qdq.onnx` and build that model",
            notes=["from TensorRT 11, INT8 comes only from Q/DQ nodes in the ONNX file"],
        )
    elif target.dla:
        yield from _dla(target, scales, evidence.model)


def _device(target: Target) -> str:
    capability = target.compute_capability and "compute capability {}.{}".format(*target.compute_capability)
    if target.gpu:
        return f"`{target.gpu}`" + (f" ({capability})" if capability else "")
    return f"a GPU of {capability}" if capability else "the GPU in the log"


def _dropped_gpu(target: Target, log: BuildLog) -> Finding | None:
    if target.compute_capability and target.trt_version:
        release = target.trt_version[:2]
        for below, first_without, last_with in DROPPED:
            if target.compute_capability < below and release >= first_without:
                return RULE.finding(
                    f"TensorRT {release[0]}.{release[1]} no longer supports {_device(target)}",
                    f"build with TensorRT {last_with} or earlier, or deploy on a newer GPU",
                )
    if event := log.event("unsupported-sm"):
        return RULE.finding(
            "the TensorRT in the log does not support the GPU that it ran on",
            "install a release that lists this GPU: an older one for an old GPU, a newer one for a new GPU",
            notes=[f"see line {event.line} of the log"],
        )
    return None


def _no_int8(target: Target) -> Finding:
    fallback = "FP32" if target.fast_fp16 is False else "FP16"
    return RULE.finding(
        f"{_device(target)} has no INT8 arithmetic",
        f"build in {fallback} for this GPU, or deploy on compute capability 6.1, or 7.0 and up",
        notes=["an engine built with the INT8 flag gains no speed here"],
    )


def _no_fp16(target: Target, log: BuildLog) -> Finding:
    help = "build without the FP16 flag, and pin sensitive layers to FP32; INT8 is fast on this GPU"
    asked = log.event("no-native-fp16")
    notes = [f"the build asked for FP16 (line {asked.line} of the log)"] if asked else []
    other_cause = any(event.kind in FAILURE_CAUSES or event.kind.startswith("qdq-") for event in log.events)
    if asked and log.event("build-failed") and not other_cause:
        message = f"the FP16 build failed on {_device(target)}, which has no fast FP16"
        return RULE.finding(message, help, notes=[*notes, "the fallback from INT8 is FP32 on this GPU"])
    return RULE.finding(
        f"{_device(target)} has no fast FP16, so layers that leave INT8 fall back to FP32",
        help,
        severity="warning" if asked else "note",
        notes=notes,
    )


def _dla(target: Target, scales: ScaleTable | None, model: ModelFacts | None) -> Iterator[Finding]:
    name = (target.gpu or "").lower()
    if target.compute_capability not in (None, *DLA_CAPABILITIES) or ("orin" in name and "nano" in name):
        yield RULE.finding(
            f"{_device(target)} has no DLA",
            "build for the GPU, or deploy on Xavier, Orin NX or AGX Orin",
        )
        return
    if scales and scales.format == "tensorrt-cache" and scales.algorithm != DLA_ALGORITHM:
        yield RULE.finding(
            f"DLA needs an `{DLA_ALGORITHM}` cache, and this one is headed `{scales.header}`",
            f"change the header's last word to `{DLA_ALGORITHM}` and build with an `IInt8EntropyCalibrator2`"
            if scales.version
            else "write a new cache with `int8doctor calibrate`",
        )
    if model is None:
        return
    if scales:
        yield from _unequal_scales(model, scales, ("MaxPool", "AveragePool"), "pooling layer")
        yield from _unequal_scales(model, scales, ("Concat",), "Concat layer")
    if promoted := model.nodes_of([name for name, facts in model.tensors.items() if facts.op in FP16_ON_DLA]):
        yield RULE.finding(
            f"DLA runs {counted(len(promoted), 'Sigmoid or Tanh layer')} in FP16, not INT8",
            "build with FP16 enabled as well as INT8",
            severity="note",
            nodes=promoted,
            notes=["the simulation follows the GPU's fusions, which differ from DLA's"],
        )


def _unequal_scales(model: ModelFacts, scales: ScaleTable, ops: tuple[str, ...], noun: str) -> Iterator[Finding]:
    spans = {}
    for name, facts in model.tensors.items():
        if facts.op in ops and facts.kind == "activation":
            known = (scales.scales.get(tensor, 0.0) for tensor in (name, *facts.inputs))
            ranges = [scale * STEPS for scale in known if usable(scale)]
            if ranges and not math.isclose(min(ranges), max(ranges), rel_tol=RULE.thresholds["same_scale"]):
                spans[name] = min(ranges), max(ranges)
    if spans:
        names = sorted(spans, key=lambda name: spans[name][0] / spans[name][1])
        low, high = spans[names[0]]
        yield RULE.finding(
            f"inputs and output differ in scale at {counted(len(names), noun)}, where DLA needs one scale",
            "give each such layer's inputs and output the widest of their ranges, or leave it to the GPU",
            severity="warning",
            tensors=names,
            nodes=model.nodes_of(names),
            notes=[f"around {listed(names[:1])} the ranges run from {number(low)} to {number(high)}"],
        )


RULE = Rule(
    name="target-unsupported",
    severity="error",
    summary="the target GPU, DLA or TensorRT version cannot run this plan",
    needs=("target",),
    check=check,
    detects="A GPU without INT8 or without fast FP16, a TensorRT release that dropped the GPU, a scale file "
    "aimed at TensorRT 11, and scales or layers that DLA cannot take. The target comes from `--gpu`, "
    "`--dla`, `--trt-version` and the build log.",
    why="TensorRT often builds an engine regardless. Jetson Nano and TX2 have no INT8, so nothing is "
    "gained. GTX 10-series cards have no fast FP16, so layers that leave INT8 run in FP32. DLA needs one "
    "scale across each pooling and Concat layer. TensorRT 11 has no calibrators at all.",
    remedy="Use the precisions that the device has, and a release that supports it. For TensorRT 11, turn "
    "the model and its scales into a Q/DQ model with `int8doctor convert`.",
    thresholds={"qdq_only_major": 11, "same_scale": 1e-6},
    rank=20,
)
