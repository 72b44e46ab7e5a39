from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule
from int8doctor.rulekit import SampleSet, TensorRange

from ._faulty_ranges import range_findings


def is_too_wide(entry: TensorRange, samples: SampleSet) -> bool:
    """A calibration set may hold larger values than the samples do: the fewer or less real they are, the more so."""
    limit = RULE.thresholds["ratio" if samples.count >= RULE.thresholds["few_samples"] else "ratio_on_few"]
    if samples.kind == "synthetic":
        limit = RULE.thresholds["ratio_on_synthetic"]
    return bool(entry.range and entry.peak and entry.range / entry.peak >= limit)


def check(evidence: Evidence) -> Iterator[Finding]:
    return range_findings(RULE, evidence, "far too wide", "look for one extreme sample in the calibration set")


RULE = Rule(
    name="range-too-wide",
    severity="error",
    summary="A range is so wide that values span few INT8 steps.",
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
        "harmful_below_db": 20,
        "worth_a_warning": 16,
    },
    detects="A rounded tensor whose range is at least 4 times its observed peak (8 times on under 32 samples, 12 "
    "times on synthetic ones). It is an error when its own noise rivals that of all sound layers together, and "
    "the output suffers. A range near the peak is never reported, however noisy the layer.",
    why="INT8 has 127 steps between zero and the range. Values that reach only a few of them lose nearly all "
    "detail. One outlier in the calibration set is enough under min-max calibration.",
    remedy="Correct the range with `int8doctor fix`, which keeps the layer in INT8, or move the layers that read "
    "the tensor to FP16.",
)
