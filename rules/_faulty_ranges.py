"""The findings of the two rules that compare a range with its values."""

from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule
from int8doctor.rulekit import is_absurd, listed, number, percent


def range_findings(rule: Rule, evidence: Evidence, fault: str, advice: str) -> Iterator[Finding]:
    """The findings for the range faults that share the rule's name: the harmful ones, and the rest."""
    comparison, model = evidence.comparison, evidence.model
    assert comparison and model
    faulty = {r.tensor: r for r in comparison.ranges if r.fault == rule.name and not is_absurd(r.range or 0)}
    suspects = [suspect for suspect in comparison.suspects if suspect.tensor in faulty]
    basis = "simulated on synthetic samples" if comparison.samples.kind == "synthetic" else "simulated"
    cure = f"run `int8doctor fix` to correct the range, or {advice} and calibrate again"
    if suspects:
        worst = suspects[0]
        loses_accuracy = any(score.falls_short for score in comparison.outputs)
        # Made-up values stand in for pictures far better than for other data.
        trusted = comparison.samples.kind == "user" or any(spec.image_layout for spec in model.inputs)
        harmful = trusted and (loses_accuracy or worst.impact_sqnr_db < rule.thresholds["harmful_below_db"])
        yield rule.finding(
            f"the range of `{worst.tensor}` is {fault}: {worst.evidence}",
            cure,
            severity="error" if harmful else "warning",
            tensors=[suspect.tensor for suspect in suspects if suspect.tensor],
            nodes=[node for suspect in suspects for node in suspect.nodes],
            notes=[
                f"this alone leaves {worst.impact_sqnr_db:.0f} dB at the output, and makes "
                f"{percent(worst.impact_share)} of its noise ({basis})",
                *(f"so is that of `{other.tensor}`: {other.evidence}" for other in suspects[1:4]),
                *([f"and {len(suspects) - 4} more"] if len(suspects) > 4 else []),
            ],
        )
    elif comparison.samples.kind == "user":
        factor = rule.thresholds["worth_a_warning"]
        gross = [r for r in faulty.values() if r.range and r.peak and not 1 / factor < r.range / r.peak < factor]
        if gross:
            names = [entry.tensor for entry in gross]
            yield rule.finding(
                f"the range of {listed(names, 1)} is {fault}, with little effect on the output: range "
                f"{number(gross[0].range or 0)}, values reach {number(gross[0].peak or 0)}",
                cure,
                severity="warning",
                tensors=names,
                nodes=model.nodes_of(names),
                notes=[basis],
            )
