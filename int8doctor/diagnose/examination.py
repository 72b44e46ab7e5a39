"""Evidence, with the reasons for what is missing from it."""

from dataclasses import dataclass, field

from int8doctor.records.report import Skipped, Suggestion
from int8doctor.records.rule import Evidence

_NO_SCALES = {"scales": "there are no scales: no scale file was given, and no Q/DQ nodes hold any"}


@dataclass(frozen=True)
class Examination:
    evidence: Evidence
    absent: dict[str, str] = field(default_factory=dict)
    """By field of the evidence, why it is None."""
    skipped: tuple[Skipped, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()

    @classmethod
    def not_run(cls, evidence: Evidence, reason: str) -> "Examination":
        """No comparison was made."""
        absent = dict.fromkeys(("model", "observations", "comparison"), reason) | _NO_SCALES
        return cls(evidence, absent, (Skipped("comparison", reason),))
