"""MXFP8: FP8 codes, and a power of two as the scale of each block of 32.

An activation's scales are computed wholly at run time, so it has no range that could be wrong.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto, helper

from int8doctor.graph.network import Array, Node
from int8doctor.quant.formats.arithmetic import ARRAYS, Arithmetic, Values
from int8doctor.quant.formats.format import Format, Lifted
from int8doctor.quant.formats.pair import QdqPair
from int8doctor.quant.formats.scaling import Scaling

if TYPE_CHECKING:
    from int8doctor.quant.formats.writer import NodeWriter, Value

_DYNAMIC = "TRT_MXFP8DynamicQuantize"
_EXPONENT_BIAS = 127
_LEAST_SCALE = 2.0**-126


class Mxfp8(Format):
    name = "mxfp8"
    element = TensorProto.FLOAT8E4M3FN
    opset = 19
    layers = "matrix multiplies over a multiple of 32 values"
    block = 32
    stores_codes = True

    @property
    def span(self) -> float:
        return math.inf

    @property
    def finest(self) -> float:
        return 0.0

    def activation_scaling(self, scale: Array, axis: int) -> Scaling:
        return Scaling(None, axis, self.block)

    def round(self, values: Values, scaling: Scaling, on: Arithmetic = ARRAYS) -> Values:
        def round_blocks(blocks: Values, peaks: Values) -> Values:
            steps = _next_power_of_two(peaks / np.float32(self.largest), on)
            return self.snap(blocks / steps, on) * steps

        return on.by_blocks(values, scaling.axis, scaling.block, round_blocks)

    def fit(self, node: Node, weights: Array, clip: Array | float = 1.0, block: int = 0) -> Scaling:
        scaling = super().fit(node, weights, clip)
        return replace(scaling, scale=_next_power_of_two(scaling.scale, ARRAYS))

    def emit(self, writer: "NodeWriter", value: "Value", scaling: Scaling) -> "Value":
        codes, scales = writer.node(
            _DYNAMIC,
            [value],
            "quantized",
            "scale",
            axis=scaling.axis,
            block_size=scaling.block,
            output_dtype=self.element,
        ).outputs
        return _dequantized(writer, codes, scales, scaling)

    def emit_codes(self, writer: "NodeWriter", codes: "Value", scaling: Scaling) -> "Value":
        assert scaling.scale is not None
        exponents = (np.rint(np.log2(scaling.scale)) + _EXPONENT_BIAS).astype(np.uint8)
        return _dequantized(writer, codes, writer.constant("scale", exponents), scaling)

    def lift(self, pair: QdqPair) -> Lifted | None:
        node = pair.dequantize
        if pair.element != self.element or node.attribute("block_size") != self.block:
            return None
        if not pair.computes_scales(_DYNAMIC):
            return self._lift_linear(pair)
        axis = _axis(node)
        is_matched = pair.first.outputs[1] == node.inputs[1] and _axis(pair.first) == axis
        return Lifted(self, pair.source, Scaling(None, axis, self.block)) if is_matched else None

    def _read_scaling(self, pair: QdqPair, node: Node) -> Scaling | None:
        """The standard nodes type their scales as E8M0; TensorRT's hold the same bytes as UINT8."""
        scaling = super()._read_scaling(pair, node)
        if scaling is None or scaling.scale is None:
            return None
        if helper.np_dtype_to_tensor_dtype(scaling.scale.dtype) not in (TensorProto.UINT8, TensorProto.FLOAT8E8M0):
            return None
        exponents = scaling.scale.view(np.uint8).astype(np.int32) - _EXPONENT_BIAS
        with np.errstate(over="ignore"):
            return Scaling(np.ldexp(np.float32(1), exponents), _axis(node), self.block)


def _axis(node: Node) -> int:
    return int(node.attribute("axis", -1 if node.proto.op_type.startswith("TRT_") else 1))


def _next_power_of_two(values: Values, on: Arithmetic) -> Values:
    """The last bit of 2^24 times a number is worth the power of two above it. A logarithm would be inexact."""
    shift = values * np.float32(2**24)
    return on.maximum(on.maximum((shift + values) - shift, values), _LEAST_SCALE)


def _dequantized(writer: "NodeWriter", codes: "Value", scales: "Value", scaling: Scaling) -> "Value":
    return writer.node(
        "TRT_MXFP8DequantizeLinear",
        [codes, scales],
        "dequantized",
        axis=scaling.axis,
        block_size=scaling.block,
        output_dtype=TensorProto.FLOAT,
    ).outputs[0]
