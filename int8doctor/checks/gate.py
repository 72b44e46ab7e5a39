"""The verdict, and what has changed since a baseline report."""

from collections.abc import Iterator, Sequence

from int8doctor.config import Settings
from int8doctor.records.comparison import Comparison, OutputScore
from int8doctor.records.report import BaselineChanges, Finding, Report, ScoreChange
from int8doctor.wording import counted, listed

_SMALLEST_REAL_DROP = 0.005


def failures(report: Report, settings: Settings) -> tuple[str, ...]:
    """Why the gate fails; nothing when it passes."""
    return () if settings.fail_on == "never" else tuple(_failures(report, settings))


def _failures(report: Report, settings: Settings) -> Iterator[str]:
    baseline = report.baseline
    counting = [f for f in (baseline.new if baseline else report.findings) if not f.ignored]
    for severity in ("error", "warning") if settings.fail_on == "warning" else ("error",):
        if rules := [finding.rule for finding in counting if finding.severity == severity]:
            kind = f"new {severity}" if baseline else severity
            yield f"{counted(len(rules), kind)}: {listed(dict.fromkeys(rules))}"
    for change in baseline.scores if baseline else ():
        if change.regressed:
            yield f"{change.metric} of `{change.name}` fell from {change.before:.3f} to {change.after:.3f}"
    if settings.strict:
        if checks := [entry.check for entry in report.skipped if not entry.optional]:
            yield f"--strict, and {counted(len(checks), 'check')} could not run: {listed(checks)}"
        if report.comparison and report.comparison.samples.kind == "synthetic":
            yield "--strict, and the samples are synthetic"


def changes_since(baseline: Report, name: str, report: Report) -> BaselineChanges:
    before, after = baseline.comparison, report.comparison
    notes = []
    scores: tuple[ScoreChange, ...] = ()
    if before and after and before.samples.kind == after.samples.kind == "user":
        scores = tuple(_score_changes(before, after))
        if _data_digest(baseline) != _data_digest(report) or before.samples != after.samples:
            notes.append("The baseline was measured on other samples.")
    if not scores:
        notes.append("Scores were not compared: that takes --data and the same outputs in both runs.")
    return BaselineChanges(
        name=name,
        new=tuple(f for f in report.findings if not _is_covered(f, baseline.findings)),
        resolved=tuple(
            f for f in baseline.findings if f.rule in report.checked and not _is_covered(f, report.findings)
        ),
        scores=scores,
        notes=tuple(notes),
    )


def _data_digest(report: Report) -> str | None:
    return next((file.sha256 for file in report.provenance.files if file.role == "data"), None)


def _is_covered(finding: Finding, others: Sequence[Finding]) -> bool:
    """Whether the others hold the same rule, at least as severe, on all of the same tensors."""
    severities = ("error", "warning", "note")
    as_severe = severities[: severities.index(finding.severity) + 1]
    same = [other for other in others if other.rule == finding.rule and other.severity in as_severe]
    return bool(same) and set(finding.tensors) <= {name for other in same for name in other.tensors}


def _score_changes(before: Comparison, after: Comparison) -> Iterator[ScoreChange]:
    earlier = {score.key: score for score in before.outputs}
    for score in after.outputs:
        old = earlier.get(score.key)
        if old and old.value is not None and score.value is not None:
            regressed = old.value - score.value > max(_SMALLEST_REAL_DROP, _uncertainty(old, score))
            yield ScoreChange(score.name, score.metric, old.value, score.value, regressed)


def _uncertainty(old: OutputScore, new: OutputScore) -> float:
    """The 95% margin of a fall from the one to the other."""
    below = (old.value or 0) - old.interval[0] if old.interval else 0.0
    above = new.interval[1] - (new.value or 0) if new.interval else 0.0
    return float((below**2 + above**2) ** 0.5)
