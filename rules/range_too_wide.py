from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule
from int8doctor.rulekit import SampleSet, TensorRange

from ._faulty_ranges import range_findings


def is_too_wide(entry: TensorRange, samples: SampleSet) -> bool:
    """A calibration set may hold larger values than the samples do: the fewer or less real they are, the more so."""
    limit = RULE.thresholds["ratio" if samples.count >= RULE.thresholds["few_samples"] else "ratio_on_few"]
    if entry.underflows_below is not None:
        if entry.underflowed_share < RULE.thresholds["underflowed_share"]:
            return False
        limit = RULE.thresholds["ratio_in_float_format"]
    elif samples.kind == "synthetic":
        limit = RULE.thresholds["ratio_on_synthetic"]
    return bool(entry.range and entry.peak and entry.range / entry.peak >= limit)


def check(evidence: Evidence) -> Iterator[Finding]:
    return range_findings(RULE, evidence, "far too wide", "look for one extreme sample in the calibration set")


RULE = Rule(
    name="range-too-wide",
    severity="error",
    summary="A range is so wide that values span few INT8 steps, or underflow.",
    needs=("comparison",),
    check=check,
    rank=24,
    is_faulty_range=is_too_wide,
    explains=("accuracy-loss", "calibration-unstable"),
    thresholds={
        "ratio": 4,
        "ratio_on_few": 8,
        "few_samples": 32,
        "ratio_on_synthetic": 12,
        # Under six octaves of full precision are then left below the peak.
        "ratio_in_float_format": 448,
        "underflowed_share": 0.5,
        "harmful_below_db": 20,
        "worth_a_warning": 16,
    },
    detects="A rounded tensor whose range is at least 4 times its observed peak (8 times on under 32 samples, 12 "
    "times on synthetic ones). It is an error when its own noise rivals that of all sound layers together, and "
    "the output suffers. A range near the peak is never reported, however noisy the layer. FP8 and NVFP4 "
    "tolerate a wide range, so there it must be 448 times the peak, and half of the values must underflow.",
    why="INT8 has 127 steps between zero and the range. Values that reach only a few of them lose nearly all "
    "detail. One outlier in the calibration set is enough under min-max calibration.",
    remedy="Correct the range with `int8doctor fix`, which keeps the layer in its format, or move the layers that read "
    "the tensor to FP16.",
)
