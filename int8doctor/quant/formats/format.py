"""What every number format provides: `round`, `emit` to ONNX, and `lift` from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import ml_dtypes
import numpy as np
from onnx import helper

from int8doctor.graph.network import Array, Node, channel_peaks, output_axis
from int8doctor.quant.formats.arithmetic import ARRAYS, Arithmetic, Values, nearest_float
from int8doctor.quant.formats.pair import QdqPair
from int8doctor.quant.formats.scaling import Scaling, block_peaks
from int8doctor.records.comparison import FormatName

if TYPE_CHECKING:
    from int8doctor.quant.formats.writer import NodeWriter, Value

_FEWEST_OCTAVES = 6


@dataclass(frozen=True)
class Lifted:
    """A quantizer that a model holds."""

    format: "Format"
    source: str
    """The float tensor that is rounded, or the constant that holds the codes."""
    scaling: Scaling
    codes: Array | None = None
    """Those of a constant; None for an activation."""


class Format:
    """The defaults are those of a float type under constant scales, in standard Q/DQ nodes."""

    name: ClassVar[FormatName]
    element: ClassVar[int]
    """ONNX's number for the type of its codes."""
    opset: ClassVar[int]
    """The oldest in which it can be written."""
    layers: ClassVar[str]
    """Those that it suits, in words."""
    block: ClassVar[int] = 0
    """How many values share a scale; 0 when a tensor or an output channel does."""
    wider: ClassVar[str | None] = None
    """The format that is one step up, short of float."""
    is_integer: ClassVar[bool] = False
    rounds_activations: ClassVar[bool] = True
    stores_codes: ClassVar[bool] = False
    """Whether a model holds its weights as codes, rather than as floats before a Q node."""

    def __repr__(self) -> str:
        return self.label

    @property
    def label(self) -> str:
        return self.name.upper()

    @cached_property
    def dtype(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.element)

    @property
    def bits(self) -> int:
        return int(ml_dtypes.finfo(self.dtype).bits)

    @property
    def largest(self) -> float:
        """Its largest code."""
        return float(ml_dtypes.finfo(self.dtype).max)

    @property
    def span(self) -> float:
        """An activation's range, in units of the scale that the model stores; infinite when it stores none."""
        return self.largest

    @property
    def finest(self) -> float:
        """The smallest magnitude that keeps its full precision, in the same units."""
        return float(ml_dtypes.finfo(self.dtype).smallest_normal)

    @property
    def significant_bits(self) -> int:
        return int(ml_dtypes.finfo(self.dtype).nmant) + 1

    @property
    def most_headroom(self) -> float:
        """The range over the peak that still leaves full precision to nearly all of a tensor's energy."""
        return self.span / self.finest / 2**_FEWEST_OCTAVES if self.finest else math.inf

    @property
    def half_top_step(self) -> float:
        """Half the gap below a float format's largest code, as a share of that code."""
        limits = ml_dtypes.finfo(self.dtype)
        return float(limits.eps) * 2.0 ** (limits.maxexp - 2) / self.largest

    def suits(self, node: Node, weights: Array) -> bool:
        """Whether TensorRT has this weighted layer in this format."""
        is_product = node.op in ("MatMul", "Gemm") and weights.ndim == 2 and not node.attribute("transA", 0)
        return is_product and weights.shape[input_axis(node, weights)] % max(self.block, 1) == 0

    def opset_behind(self, op: str | None) -> int:
        """The opset that it needs for an activation that this operator writes."""
        return self.opset

    def snap(self, units: Values, on: Arithmetic = ARRAYS) -> Values:
        """The nearest codes, as floats, with ties to even."""
        return nearest_float(units, self.dtype, on)

    def activation_scaling(self, scale: Array, axis: int) -> Scaling:
        """From the one scale that a model stores for an activation."""
        return Scaling(scale)

    def round(self, values: Values, scaling: Scaling, on: Arithmetic = ARRAYS) -> Values:
        """Quantize and dequantize an activation."""
        codes = self.snap(values / scaling.scale, on)
        codes *= scaling.scale
        return codes

    def fit(self, node: Node, weights: Array, clip: Array | float = 1.0, block: int = 0) -> Scaling:
        """Scales that reach `clip` times the peak of each output channel, or of each block."""
        block = block or self.block
        axis = input_axis(node, weights) if block else output_axis(node, weights)
        peaks = block_peaks(weights, axis, block) if block else channel_peaks(weights, axis)
        scales = peaks * np.asarray(clip, np.float32) / np.float32(self.largest)
        # All-zero channels get a scale that TensorRT accepts.
        return Scaling(np.where(scales >= np.finfo(np.float32).tiny, scales, np.float32(1)), axis, block)

    def encode(self, weights: Array, scaling: Scaling) -> Array:
        with np.errstate(all="ignore"):
            codes = np.asarray(self.snap(weights / scaling.steps(weights.shape)))
        return (np.nan_to_num(codes) if np.isnan(codes.sum()) else codes).astype(self.dtype)

    def decode(self, codes: Array, scaling: Scaling) -> Array:
        values = codes.astype(np.float32)
        if scaling.zero is not None:
            values -= scaling.spread(scaling.zero.astype(np.float32), codes.shape)
        # A scale that is not finite destroys its weights without spreading NaN, which would hide the layer.
        values *= np.nan_to_num(scaling.steps(codes.shape), posinf=0, neginf=0)
        return values

    def emit(self, writer: "NodeWriter", value: "Value", scaling: Scaling) -> "Value":
        """Write the nodes that round a float tensor."""
        return writer.linear(value, scaling, self.element)

    def emit_codes(self, writer: "NodeWriter", codes: "Value", scaling: Scaling) -> "Value":
        """Write the nodes that turn stored codes into weights."""
        return writer.linear(codes, scaling, self.element, stored=True)

    def lift(self, pair: QdqPair) -> Lifted | None:
        """None unless the nodes are this format's, in a form that it can express."""
        return self._lift_linear(pair) if pair.element == self.element else None

    def _read_scaling(self, pair: QdqPair, node: Node) -> Scaling | None:
        scaling = pair.scaling(node)
        if scaling is None or (scaling.zero is not None and scaling.zero.astype(np.float32).any()):
            return None
        return replace(scaling, zero=None)

    def _lift_linear(self, pair: QdqPair) -> Lifted | None:
        there, back = self._read_scaling(pair, pair.first), self._read_scaling(pair, pair.dequantize)
        if there is None or back is None:
            return None
        if pair.source in pair.network.varying:
            is_plain = pair.quantize and self.rounds_activations and _same_single_scale(there, back)
            return Lifted(self, pair.source, there) if is_plain and not self.block else None
        values = pair.operand(pair.first, 0)
        if values is None or not (there.fits(values.shape) and back.fits(values.shape)):
            return None
        return Lifted(self, pair.source, back, self.encode(values, there) if pair.quantize else values)


def input_axis(node: Node, weights: Array) -> int:
    """The axis of a matrix multiply's weights that is summed over."""
    return 1 - output_axis(node, weights) if weights.ndim == 2 else weights.ndim - 2


def _same_single_scale(first: Scaling, second: Scaling) -> bool:
    def numbers(scaling: Scaling) -> Array:
        operands = (0 if operand is None else operand for operand in (scaling.scale, scaling.zero))
        return np.concatenate([np.ravel(operand).astype(np.float64) for operand in operands])

    return numbers(first).size == 2 and np.array_equal(numbers(first), numbers(second), equal_nan=True)
