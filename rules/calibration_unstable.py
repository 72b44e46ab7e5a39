from collections.abc import Iterator, Sequence

from int8doctor import Evidence, Finding, NotChecked, Rule
from int8doctor.rulekit import RangeSpread, counted, number


def check(evidence: Evidence) -> Iterator[Finding]:
    seen, comparison = evidence.observations, evidence.comparison
    assert seen and comparison
    if seen.sample_kind == "synthetic":
        raise NotChecked("that takes real samples; give --data")
    if seen.sample_count == 1:
        raise NotChecked("that takes two samples or more")
    suspects = {suspect.tensor for suspect in comparison.suspects}
    causes = {
        f"from one half of these {seen.sample_count} samples to the other": _moved(seen.by_subset, suspects),
        "with batch size and order, under entropy calibration": _moved(seen.by_batching, suspects),
    }
    moved = [(cause, spreads) for cause, spreads in causes.items() if spreads]
    if not moved:
        return
    lines = [
        f"{counted(len(spreads), 'range')} would move by over {RULE.thresholds['ratio'] - 1:.0%} {cause}; "
        f"`{spreads[0].tensor}` from {number(spreads[0].low)} to {number(spreads[0].high)}"
        for cause, spreads in moved
    ]
    # Min-max ranges that these samples do not reach were calibrated on others, perhaps on plenty.
    from_others = not seen.by_batching and any(
        r.range and r.peak and r.range > 1.01 * r.peak for r in comparison.ranges
    )
    is_minor = from_others and seen.sample_count >= RULE.thresholds["very_few_samples"]
    yield RULE.finding(
        f"calibration on these samples would be unstable: {lines[0]}",
        "calibrate on about 500 samples in one large shuffled batch, or with `int8doctor calibrate`, whose result "
        "does not depend on batch size or order",
        severity="note" if is_minor else None,
        tensors=dict.fromkeys(spread.tensor for _, spreads in moved for spread in spreads),
        notes=[*lines[1:], "simulated; this matters if these samples, or as few, were the calibration set"],
    )


def _moved(spreads: Sequence[RangeSpread], suspects: set[str | None]) -> list[RangeSpread]:
    """The ranges that move, if they are many or one of them is a suspect's."""
    moved = [spread for spread in spreads if spread.high > RULE.thresholds["ratio"] * spread.low]
    moved.sort(key=lambda spread: (spread.tensor in suspects, spread.high / spread.low), reverse=True)
    many = len(moved) >= RULE.thresholds["share_moved"] * len(spreads)
    return moved if moved and (many or moved[0].tensor in suspects) else []


RULE = Rule(
    name="calibration-unstable",
    severity="warning",
    summary="Ranges would change from one calibration run to the next.",
    needs=("comparison", "observations"),
    check=check,
    rank=65,
    thresholds={"ratio": 1.15, "share_moved": 0.05, "very_few_samples": 16},
    detects="With under 32 samples, ranges that differ between the two halves of them. For an entropy cache, with as "
    "few samples or with a loss of accuracy, ranges that move when TensorRT's histogram is grown in another batch "
    "size or order. It is only a note when the ranges plainly come from other samples.",
    why="TensorRT sizes each histogram on the first batch and doubles it as needed, so entropy ranges depend on "
    "batching. With 10 or 20 images, that alone can cost points of accuracy.",
    remedy="Use about 500 samples, in one large shuffled batch.",
)
