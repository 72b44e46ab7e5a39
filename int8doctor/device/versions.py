"""TensorRT's version numbers, dotted and packed."""

import re


def version_parts(text: str) -> tuple[int, ...] | None:
    """Up to three parts of "10", "8.6.1" or "10.3.0.26", or all three of a packed 8601 or 100300."""
    if re.fullmatch(r"[0-9]{4,6}", text):
        major, rest = divmod(int(text), 1000 if len(text) == 4 else 10000)
        return (major, *divmod(rest, 100))
    if re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,3}){0,3}", text):
        return tuple(int(part) for part in text.split(".")[:3])
    return None


def padded(parts: tuple[int, ...]) -> tuple[int, int, int]:
    major, minor, patch = (*parts, 0, 0)[:3]
    return major, minor, patch
