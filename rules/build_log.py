"""Known messages in a build log, each with its likely cause and cure."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from int8doctor import Evidence, Finding, Rule
from int8doctor.rulekit import REFUSALS, BuildLog, Severity, listed


class Diagnosis(NamedTuple):
    message: str
    cause: str
    help: str
    severity: Severity = "error"
    subjects: Literal["tensors", "nodes", "other"] = "other"
    symptom_of: tuple[str, ...] = ()
    """Events that account for this one."""


DIAGNOSES = {
    "no-calibration-data": Diagnosis(
        "the calibrator's data loader gave no batch",
        "the loader is empty, or is a generator that an earlier build used up",
        "pass a list of batches or a fresh generator, or a cache that TensorRT accepts",
        symptom_of=("cache-rejected",),
    ),
    "random-calibration": Diagnosis(
        "Polygraphy calibrated on random data",
        "it had neither a cache nor a data loader, so the ranges describe noise",
        "delete the cache that it wrote, and pass real samples with `--data-loader-script`",
    ),
    "uniformly-zero": Diagnosis(
        "calibration met a tensor that held only zeros",
        "the batches never reached the device, or a branch of the model is dead on these samples",
        "check that `get_batch` copies real samples to the device; keep a dead branch in float",
        subjects="tensors",
    ),
    "calibration-failed": Diagnosis(
        "calibration ended without any scales",
        "the calibrator delivered no batch, or there was neither a calibrator nor a usable cache",
        "make `get_batch` return device pointers at least once, or write a cache with `int8doctor calibrate`",
        symptom_of=("no-calibration-data", "uniformly-zero", "cache-rejected", "cache-not-found"),
    ),
    "range-assertion": Diagnosis(
        "calibration stopped at the assertion `min_ <= max_`",
        "NaN in the samples or in an activation is the likely cause",
        "feed contiguous float32 batches, and run `int8doctor inspect MODEL --data SAMPLES` to find the NaN",
    ),
    "bias-assertion": Diagnosis(
        "the builder stopped at an assertion while quantizing a bias",
        "a scale of zero is the likely cause",
        "run `int8doctor inspect MODEL SCALES` to find the zero scale, and `int8doctor fix` to replace it",
    ),
    **{kind: Diagnosis(*refusal) for kind, refusal in REFUSALS.items()},
    "node-refused": Diagnosis(
        "TensorRT's parser refused a node",
        "its operator, or one of its types or attributes, is not one that this release reads",
        "read the parser's reason on that line; `int8doctor inspect MODEL --compile` tries a changed model here",
        subjects="nodes",
        symptom_of=tuple(REFUSALS),
    ),
    "no-implementation": Diagnosis(
        "TensorRT found no kernel for a layer",
        "the workspace is too small, or no kernel has the precisions or Q/DQ placement asked of it",
        "raise the workspace limit, allow a float type for that layer, or try a newer TensorRT",
        subjects="nodes",
        symptom_of=("unsupported-sm",),
    ),
    "removed-option": Diagnosis(
        "trtexec does not know a precision option that it was given",
        "TensorRT 11 removed calibration and all precision flags, and per-layer flags need 8.4 or later",
        "on TensorRT 11, build the Q/DQ model from `int8doctor convert` with no precision flags",
    ),
    "fp16-layernorm": Diagnosis(
        "LayerNorm runs in FP16, where it can overflow",
        "it squares its inputs, and FP16 ends at 65,504",
        "export with opset 17 or later, which keeps LayerNormalization whole, or pin its layers to FP32",
        severity="warning",
    ),
    "fp16-subnormal": Diagnosis(
        "some weights are too small for FP16 to hold exactly",
        "values under 6.1e-05 lose digits or become zero, which is rarely felt",
        "if an FP16 engine is also inaccurate, pin the layers with these weights to FP32",
        severity="note",
    ),
}
REPORTED_ELSEWHERE = (
    "scales-not-found",
    "cache-rejected",
    "cache-not-found",
    "unsupported-sm",
    "no-native-fp16",
)


def check(evidence: Evidence) -> Iterator[Finding]:
    log = evidence.log
    if log is None:
        return
    findings = list(_known_messages(log))
    yield from findings
    explained = any(finding.severity == "error" for finding in findings) or any(map(log.event, REPORTED_ELSEWHERE))
    if (failed := log.event("build-failed")) and not explained:
        first = log.event("error") or failed
        yield RULE.finding(
            "the run in the log failed, for a reason that is not a known INT8 fault",
            f"start from line {first.line} of the log, and check whether an FP32 build fails too",
            severity="warning",
        )


def _known_messages(log: BuildLog) -> Iterator[Finding]:
    for event in log.events:
        diagnosis = DIAGNOSES.get(event.kind)
        if diagnosis is None or any(map(log.event, diagnosis.symptom_of)):
            continue
        named = f", which names {listed(event.subjects)}" if event.subjects else ""
        refused = log.event("node-refused") if event.kind in REFUSALS else None
        yield RULE.finding(
            diagnosis.message,
            diagnosis.help,
            severity=diagnosis.severity,
            tensors=event.subjects if diagnosis.subjects == "tensors" else (),
            nodes=event.subjects if diagnosis.subjects == "nodes" else refused.subjects if refused else (),
            notes=[diagnosis.cause, f"see line {event.line} of the log{named}"],
        )


RULE = Rule(
    name="build-log",
    severity="error",
    summary="the build log holds a known failure or warning",
    needs=("log",),
    check=check,
    detects="Failed calibration, all-zero tensors, layers without a kernel, Q/DQ nodes that TensorRT "
    "refused, and FP16 warnings about LayerNorm and tiny weights. A failure with no known message is a "
    "warning that points to the log's first error.",
    why="TensorRT's messages name the check that failed, seldom the mistake behind it, and they lie among "
    "thousands of routine lines.",
    remedy="Follow the finding's help and build again. The cause given is the likely one; inspecting the "
    "model and its scales together with the log can confirm it.",
    rank=45,
)
