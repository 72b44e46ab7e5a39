"""What to call a model's low precision."""

from collections.abc import Mapping


def format_name(formats: Mapping[str, float]) -> str:
    """'FP8', or 'INT4 and FP8', from the shares of the work. Reports that have none are of INT8 models."""
    used = sorted((name for name in formats if name != "float"), key=lambda name: -formats[name])
    return " and ".join(map(str.upper, used)) or "INT8"


def quantized_share(formats: Mapping[str, float], int8_share: float) -> float:
    return sum(share for name, share in formats.items() if name != "float") if formats else int8_share
