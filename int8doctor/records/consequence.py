"""What a bad value in a scale file would do, as far as the evidence shows. Several rules grade by it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from int8doctor.records.report import Finding, Severity
from int8doctor.records.rule import Evidence, Rule
from int8doctor.records.scales import is_absurd, usable
from int8doctor.wording import listed, number, percent

_MOST_BAD_ENTRIES = 0.08
"""Working caches reach 6%."""
_MASK_SIZE = 1e8


class Graded(Struct, frozen=True):
    severity: Severity
    tensors: tuple[str, ...]
    reason: str


def is_mask(evidence: Evidence, tensor: str) -> bool:
    """Attention masks hold minus infinity, or something as large, on purpose."""
    if evidence.model is None:
        return "mask" in tensor.lower()
    return evidence.model.transformer and not evidence.model.is_rounded(tensor) and _is_huge(evidence, tensor)


def _is_huge(evidence: Evidence, tensor: str) -> bool:
    sizes = (evidence.peak(tensor), evidence.scales.range(tensor) if evidence.scales else None)
    return any(size is not None and size >= _MASK_SIZE for size in sizes)


def grade(evidence: Evidence, tensors: Iterable[str]) -> Graded | None:
    """The worst consequence among these entries, and the entries that share it."""
    names = tuple(name for name in tensors if not is_mask(evidence, name))
    model = evidence.model
    if model is None:
        return _grade_without_model(evidence, names)
    if rounded := tuple(filter(model.is_rounded, names)):
        return Graded("error", rounded, "INT8 layers read these values, so all that follows them is wrong")
    activations = tuple(n for n in names if n in model.tensors and model.tensors[n].kind == "activation")
    reason = "harmless as long as TensorRT fuses as usual, because these values are never rounded"
    return Graded("warning", activations, reason) if activations else None


def _grade_without_model(evidence: Evidence, names: tuple[str, ...]) -> Graded | None:
    assert evidence.scales
    scales = evidence.scales.scales
    names = tuple(name for name in names if "[Constant]" not in name)
    if not names:
        return None
    broken = [name for name, scale in scales.items() if not usable(scale) and "[Constant]" not in name]
    if evidence.scales_input in names and evidence.scales_input in broken:
        return Graded("error", names, "the network's input is among them")
    if len(broken) > _MOST_BAD_ENTRIES * len(scales) and not set(names).isdisjoint(broken):
        return Graded("error", names, f"{len(broken)} of {len(scales)} entries are unusable, too many to be innocent")
    return Graded(
        "note",
        names,
        "working caches hold such values on masks, indices and constants; give the model to check",
    )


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
