"""A scale file's content, whatever its format."""

import math

from msgspec import Struct

STEPS = 127
"""INT8 steps between zero and a tensor's range: range = scale * STEPS."""

FP16_MAX = 65504.0

Version = tuple[int, int, int]


class ScaleTable(Struct, frozen=True, kw_only=True):
    format: str
    """tensorrt-cache, onnxruntime-text, onnxruntime-json, onnxruntime-flatbuffers, dynamic-ranges,
    nvdla-json, or qdq for the quantizers of a Q/DQ model."""
    scales: dict[str, float]
    """By tensor name, in the file's order. Values may be zero, negative, infinite or NaN."""
    header: str | None = None
    version: Version | None = None
    algorithm: str | None = None
    """The header's word, such as EntropyCalibration2."""

    def range(self, tensor: str) -> float | None:
        scale = self.scales.get(tensor)
        return None if scale is None else scale * STEPS

    def ranges(self) -> dict[str, float]:
        return {tensor: scale * STEPS for tensor, scale in self.scales.items()}


def usable(scale_or_range: float) -> bool:
    return math.isfinite(scale_or_range) and scale_or_range > 0


def is_absurd(size: float) -> bool:
    """A usable range that no trained activation has. Of real ranges, 99.9% are under 2e5."""
    return usable(size) and not 1e-8 <= size <= 1e6
