from collections.abc import Iterator

from int8doctor import Evidence, Finding, NotChecked, Rule
from int8doctor.rulekit import score_text


def check(evidence: Evidence) -> Iterator[Finding]:
    comparison = evidence.comparison
    assert comparison
    if comparison.samples.kind == "synthetic":
        raise NotChecked("that takes real samples; give --data")
    limits = RULE.thresholds
    for score in comparison.outputs:
        lost = [
            c for c in score.lost_classes if c.fp32 >= limits["fewest"] and c.quantized <= limits["share_left"] * c.fp32
        ]
        # A model that is wrong on most samples has lost more than a class.
        if not lost or (score.value or 0) < limits["least_score"]:
            continue
        worst = max(lost, key=lambda loss: loss.fp32)
        is_quantity = any(other.value >= other.threshold for other in score.other_readings)
        finds = "finds" if score.fp32_accuracy is None else "rightly finds"
        yield RULE.finding(
            f"class {worst.index} of `{score.name}` is lost: FP32 {finds} it in {worst.fp32} samples, and the "
            f"quantized model in {worst.quantized or 'none'} of them",
            "calibrate on samples that include this class, with min-max ranges: entropy clips rare large values",
            severity="error" if worst.fp32 >= limits["fewest_for_error"] and not is_quantity else "warning",
            tensors=[score.name],
            notes=[
                f"{score.metric} is {score_text(score.value or 0)} all the same, because the class is rare",
                *(f"so is class {c.index}: {c.quantized} of {c.fp32}" for c in lost if c is not worst),
            ],
            size=sum(loss.fp32 - loss.quantized for loss in lost) / comparison.samples.count,
        )


RULE = Rule(
    name="class-lost",
    severity="error",
    summary="A class that FP32 finds is gone after quantization.",
    needs=("comparison",),
    check=check,
    rank=44,
    explains=("accuracy-loss",),
    thresholds={"fewest": 4, "fewest_for_error": 8, "share_left": 0.1, "least_score": 0.5},
    detects="A class that FP32 finds in several samples, and the quantized model in a tenth of them or fewer. It needs "
    "no labels. It is a warning on under 8 samples, where a few close calls could do the same.",
    why="A defect in 5% of the samples can vanish entirely while agreement stays at 0.95. The values that mark a rare "
    "class are rare too, and calibration clips them.",
    remedy="Calibrate on samples of every class, or run `int8doctor fix` on such samples.",
)
