"""What a model's own quantization nodes show."""

from typing import Literal

from msgspec import Struct

ProblemKind = Literal[
    "operator",
    "type",
    "int16",
    "uint8",
    "int32-bias",
    "scale",
    "fp16-scale",
    "zero-point",
    "no-zero-point",
    "zero-point-count",
    "axis",
    "no-axis",
    "default-axis",
    "input-axis",
    "deconvolution-axis",
    "activation-axis",
    "narrow-groups",
    "opset",
    "block",
    "int4-block",
    "mixed-types",
]


class QdqProblem(Struct, frozen=True):
    """A form that at least one TensorRT release rejects or misreads."""

    kind: ProblemKind
    nodes: tuple[str, ...]
    detail: str = ""


class QdqFacts(Struct, frozen=True, kw_only=True):
    problems: tuple[QdqProblem, ...] = ()
    formats: tuple[str, ...] = ()
    """Every number format that some tensor is stored in."""
    residuals: int = 0
    """How many residual Adds lie between quantized layers."""
    float_residuals: tuple[str, ...] = ()
    """Those of them that must run in float."""
