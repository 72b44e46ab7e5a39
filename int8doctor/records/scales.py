"""A scale file's content, whatever its format."""

import math

from msgspec import Struct

from int8doctor.records.versions import Version, packed

STEPS = 127
"""INT8 steps between zero and a tensor's range: range = scale * STEPS."""

FP16_MAX = 65504.0

TRTEXEC_ALGORITHM = "EntropyCalibration2"
"""The only algorithm that trtexec accepts in a cache's header."""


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


def reported(size: float) -> float | None:
    """A range or a peak as reports hold it: six digits, or None where strict JSON has no number."""
    return float(f"{size:.6g}") if math.isfinite(size) else None


def cache_header(version: Version, algorithm: str = TRTEXEC_ALGORITHM) -> str:
    return f"TRT-{packed(version)}-{algorithm}"
