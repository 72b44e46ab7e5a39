"""Phrases that findings, errors and reports share."""

from collections.abc import Iterable


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """'1 range', '3 ranges'."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[str], most: int = 3) -> str:
    """'`a`, `b`, `c` and 4 more'."""
    quoted = [f"`{name}`" for name in names]
    shown = ", ".join(quoted[:most])
    return f"{shown} and {len(quoted) - most} more" if len(quoted) > most else shown


def number(value: float) -> str:
    """Three significant digits, with no exponent for everyday sizes."""
    return f"{value:.0f}" if 999 < abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float) -> str:
    """A share that never rounds to a false 0% or 100%."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def score_text(value: float) -> str:
    """Three decimals, or five where three would round up to a perfect score."""
    return f"{value:.5f}" if 0.999 < value < 1 else f"{value:.3f}"
