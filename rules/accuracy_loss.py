from collections.abc import Iterator

from int8doctor import Evidence, Finding, NotChecked, Rule
from int8doctor.rulekit import Comparison, OutputScore, counted, number, percent, score_text


def check(evidence: Evidence) -> Iterator[Finding]:
    comparison = evidence.comparison
    assert comparison
    if comparison.samples.kind == "synthetic":
        raise NotChecked("accuracy cannot be judged on synthetic samples; give --data")
    if all(score.status == "not-judged" for score in comparison.outputs):
        remark = next((score.remark for score in comparison.outputs if score.remark), None)
        raise NotChecked(remark or "the FP32 model finds nothing in these samples, so there is nothing to score")
    low = [score for score in comparison.outputs if score.falls_short]
    low.sort(key=lambda score: (score.status != "fail", (score.value or 0) - score.threshold))
    dropped = [score for score in comparison.outputs if score.drops_more_than(evidence.max_accuracy_drop)]
    messages = [_below_threshold(score) for score in low]
    is_error = bool(low) and low[0].status == "fail"
    if dropped and evidence.max_accuracy_drop is not None:
        is_error = True
        messages.insert(0, _fallen(dropped[0], evidence.max_accuracy_drop))
    if not messages:
        return
    basis = "simulated" if comparison.source == "simulated" else "measured on the device"
    suspects = comparison.suspects[:3]
    yield RULE.finding(
        f"{messages[0]} ({basis}, {counted(comparison.samples.count, 'sample')})",
        _advice(comparison, is_error),
        severity="error" if is_error else "warning",
        tensors=[suspect.tensor for suspect in comparison.suspects if suspect.tensor],
        nodes=[node for suspect in comparison.suspects for node in suspect.nodes],
        notes=[
            *messages[1:],
            *(_doubt(score) for score in low if score.other_readings and score.status == "doubtful"),
            *(f"{percent(s.impact_share)} of the noise is from `{s.layer}`: {s.evidence}" for s in suspects),
        ],
    )


def _below_threshold(score: OutputScore) -> str:
    if score.remark and (score.ruined or (score.value or 0) >= score.threshold):
        return f"{score.metric} of `{score.name}` is {score_text(score.value or 0)}, but {score.remark}"
    value, low, high = map(score_text, (score.value or 0, *(score.interval or (0, 1))))
    return f"{score.metric} of `{score.name}` is {value} (95% interval {low} to {high}), under {score.threshold:g}" + (
        f": typically off by {number(score.error.typical)}, and by up to {number(score.error.largest)}"
        if score.error
        else ""
    )


def _doubt(score: OutputScore) -> str:
    others = ", and ".join(
        f"as {other.task}, {other.metric} is {score_text(other.value)}" for other in score.other_readings
    )
    return f"the task of `{score.name}` is a guess; {others}; --task settles it"


def _fallen(score: OutputScore, limit: float) -> str:
    name = score.accuracy.metric if score.accuracy else "accuracy"
    return f"{name} falls from {score.fp32_accuracy:.1%} to {score.int8_accuracy:.1%}, by more than {limit:.1%}"


def _advice(comparison: Comparison, is_error: bool) -> str:
    clipping = sum(suspect.impact_share for suspect in comparison.suspects if suspect.cause == "clipping")
    start = "" if is_error else "give more samples to be sure; "
    if clipping > sum(suspect.impact_share for suspect in comparison.suspects) / 2:
        start += "calibration clips values that matter, so try min-max or least-squares ranges; "
    if comparison.label != "INT8":
        return f"{start}`int8doctor fix` keeps {comparison.label}, tries better scales, then moves the fewest layers up"
    return (
        f"{start}`int8doctor fix --change-weights` tries better ranges, then better weights, then the fewest layers "
        "in FP16, and says if only QAT is left"
    )


def stands_alone(evidence: Evidence) -> bool:
    """When the user set a limit, or when the loss outlives its supposed cause."""
    limited = bool(evidence.min_scores) or evidence.max_accuracy_drop is not None
    # With the engine at fault, the simulation shows what is left once that fault is gone.
    diverges = evidence.device and any(tensor.diverges for tensor in evidence.device.tensors)
    left = evidence.corrected or (evidence.device.simulated_outputs if evidence.device and diverges else ())
    return limited or any(score.status == "fail" for score in left) or _clipped_by_entropy(evidence)


def _clipped_by_entropy(evidence: Evidence) -> bool:
    """Entropy calibration may cut this deep by itself, and then the method is the cause, not one entry."""
    comparison, table = evidence.comparison, evidence.scales
    if not (comparison and table and (table.algorithm or "").startswith("Entropy")):
        return False
    if len(set(table.scales.values())) <= 2:  # made-up ranges, whatever the header says
        return False
    clipped = [comparison.range_of(s.tensor) for s in comparison.suspects if s.cause == "range-clips" and s.nodes]
    return any(r and r.range and r.peak and r.range * RULE.thresholds["deepest_entropy_cut"] > r.peak for r in clipped)


RULE = Rule(
    name="accuracy-loss",
    severity="error",
    summary="Quantized outputs are too far from FP32's for their task.",
    needs=("comparison",),
    check=check,
    rank=45,
    noted_by_cause=True,
    stands_alone=stands_alone,
    thresholds={"deepest_entropy_cut": 18},
    detects="An output whose task score is under its threshold: an error when the whole 95% interval is, a warning "
    "when only the estimate is. --min-score and --max-accuracy-drop are strict on the estimate. A loss that another "
    "error explains becomes a note of that error, unless you set one of those limits. An output that no longer "
    "follows its input is always an error. A guessed task is an error only when every plausible reading is.",
    why="Some networks lose accuracy with nothing broken: entropy calibration clips rare large values that matter, "
    "or a few layers need more than 8 bits.",
    remedy="Run `int8doctor fix`, with `--change-weights` if the weights may change. If no small set of float "
    "layers is enough, use quantization-aware training.",
)
