"""Rules explained, on a terminal and as the catalogue page."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from int8doctor.records.rule import Rule
from int8doctor.report.screen import Screen
from int8doctor.report.text import sentence

_EVIDENCE = {
    "scales": "scales",
    "model": "the model",
    "preprocessing": "a declared preprocessing",
    "observations": "a run of the float model",
    "comparison": "the comparison of FP32 with INT8",
    "target": "a target (`--gpu`, `--trt-version`)",
    "log": "a build log (`--log`)",
    "engine": "the engine's layers (`--layer-info`)",
    "device": "a device's values (`--device-outputs`, `--backend tensorrt`)",
}


def _facts(rule: Rule) -> list[tuple[str, str]]:
    needs = (" or ".join(_EVIDENCE.get(field, f"`{field}`") for field in need.split("|")) for need in rule.needs)
    facts = {
        "Default severity": rule.severity,
        "Needs": " and ".join(needs),
        "Thresholds": ", ".join(f"`{name}` = {value:g}" for name, value in rule.thresholds.items()),
        "Accounts for": ", ".join(f"`{name}`" for name in rule.explains),
    }
    return [(label, text) for label, text in facts.items() if text]


def _sections(rule: Rule) -> list[tuple[str, str]]:
    return [("What it detects", rule.detects), ("Why it matters", rule.why), ("What to do", rule.remedy)]


def _by_name(rules: Iterable[Rule]) -> list[Rule]:
    return sorted(rules, key=lambda rule: rule.name)


def print_rule(rule: Rule, console: Console) -> None:
    screen = Screen(console)
    screen.wrapped(screen.literal(rule.name, "bold"), ": ", screen.prose(sentence(rule.summary)), hang=2)
    for title, text in _sections(rule):
        screen.heading(title)
        for paragraph in text.strip().split("\n\n"):
            screen.wrapped(screen.prose(" ".join(paragraph.split())), indent=2)
    screen.line()
    for label, text in _facts(rule):
        screen.wrapped(Text(f"{label}: ", "bold"), screen.prose(text), hang=2)


def print_rules(rules: Iterable[Rule], console: Console) -> None:
    screen, ordered = Screen(console), _by_name(rules)
    width = max((len(rule.name) for rule in ordered), default=0) + 2
    for rule in ordered:
        name, severity = screen.literal(rule.name.ljust(width), "bold"), Text(f"{rule.severity:9}", "dim")
        screen.wrapped(name, severity, screen.prose(sentence(rule.summary)), hang=width + len(severity))
    screen.line()
    screen.wrapped(screen.prose("`int8doctor explain RULE` says what a rule detects and what to do about it."))


def catalogue_markdown(rules: Iterable[Rule]) -> str:
    ordered = _by_name(rules)
    lines = [
        "# Rules",
        "",
        "This page is generated from `rules/`. `int8doctor explain RULE` prints the same text. A finding "
        "can differ from its rule's default severity, because severity follows consequence. A rule whose "
        "evidence is missing is reported as skipped. When a rule reports an error, findings of the rules "
        "that it accounts for become notes of that error.",
        "",
        "| Rule | Default severity | Summary |",
        "| --- | --- | --- |",
    ]
    for rule in ordered:
        summary = sentence(rule.summary).replace("|", r"\|")
        lines.append(f"| [`{rule.name}`](#{rule.name}) | {rule.severity} | {summary} |")
    for rule in ordered:
        lines += ["", f"## {rule.name}", "", sentence(rule.summary), ""]
        lines += [f"- {label}: {text}" for label, text in _facts(rule)]
        for title, text in _sections(rule):
            lines += ["", f"**{title}.** {text}"]
    return "\n".join(lines) + "\n"
