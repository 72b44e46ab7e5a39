"""TensorRT's version numbers, dotted and packed."""

import re

Version = tuple[int, int, int]

_FIRST_WITH_SIX_DIGITS = 10


def packed(version: Version) -> int:
    """As in a cache's header: 8601 is 8.6.1, and 100300 is 10.3.0."""
    major, minor, patch = version
    return major * (10000 if major >= _FIRST_WITH_SIX_DIGITS else 1000) + minor * 100 + patch


def unpacked(code: int) -> Version:
    """Hand-made headers pack 10.3 in the old way, as 10300, so five digits are read like four."""
    major, rest = divmod(code, 1000 if code < 20000 else 10000)
    return major, rest // 100, rest % 100


def version_parts(text: str) -> tuple[int, ...] | None:
    """Up to three parts of "10", "8.6.1" or "10.3.0.26", or all three of a packed number."""
    if re.fullmatch(r"[0-9]{4,6}", text):
        return unpacked(int(text))
    if re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,3}){0,3}", text):
        return tuple(int(part) for part in text.split(".")[:3])
    return None


def padded(parts: tuple[int, ...]) -> Version:
    major, minor, patch = (*parts, 0, 0)[:3]
    return major, minor, patch


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
