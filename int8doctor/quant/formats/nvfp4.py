"""NVFP4: FP4 codes, an FP8 scale for each block of 16, and one FP32 scale for the tensor.

An activation's block scales are computed at run time, so the model stores only its outer scale.
"""

from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from int8doctor.graph.network import Array, Node
from int8doctor.quant.formats.arithmetic import ARRAYS, Arithmetic, Values
from int8doctor.quant.formats.format import Format, Lifted, input_axis
from int8doctor.quant.formats.fp8 import Fp8
from int8doctor.quant.formats.pair import QdqPair
from int8doctor.quant.formats.scaling import Scaling, block_peaks

if TYPE_CHECKING:
    from int8doctor.quant.formats.writer import NodeWriter, Value

_DYNAMIC = "TRT_FP4DynamicQuantize"
_SCALES = Fp8()
_LEAST_BLOCK_SCALE = 2.0**-9
_TINY = float(np.finfo(np.float32).tiny)


class Nvfp4(Format):
    name = "nvfp4"
    element = TensorProto.FLOAT4E2M1
    opset = 23
    layers = "matrix multiplies over a multiple of 16 values"
    block = 16
    wider = "fp8"
    stores_codes = True

    @property
    def span(self) -> float:
        return self.largest * _SCALES.largest

    @property
    def finest(self) -> float:
        return self.largest * _SCALES.finest

    def activation_scaling(self, scale: Array, axis: int) -> Scaling:
        return Scaling(None, axis, self.block, outer=float(scale))

    def round(self, values: Values, scaling: Scaling, on: Arithmetic = ARRAYS) -> Values:
        outer = np.float32(scaling.outer)

        def round_blocks(blocks: Values, peaks: Values) -> Values:
            steps = _SCALES.snap(peaks / (np.float32(self.largest) * outer), on) * outer
            # A block whose scale underflows becomes zero.
            return self.snap(blocks / on.maximum(steps, _TINY), on) * steps

        return on.by_blocks(values, scaling.axis, scaling.block, round_blocks)

    def fit(self, node: Node, weights: Array, clip: Array | float = 1.0, block: int = 0) -> Scaling:
        axis = input_axis(node, weights)
        peaks = block_peaks(weights, axis, self.block)
        outer = np.float32(max(float(peaks.max()) / self.span, _TINY))
        scales = _SCALES.snap(peaks * np.asarray(clip, np.float32) / (np.float32(self.largest) * outer))
        return Scaling(np.maximum(scales, np.float32(_LEAST_BLOCK_SCALE)), axis, self.block, outer=float(outer))

    def emit(self, writer: "NodeWriter", value: "Value", scaling: Scaling) -> "Value":
        outer = writer.constant("outer_scale", np.array(scaling.outer, np.float32))
        codes, scales = writer.node(
            _DYNAMIC,
            [value, outer],
            "quantized",
            "scale",
            axis=scaling.axis,
            block_size=scaling.block,
            scale_type=_SCALES.element,
        ).outputs
        return _dequantized(writer, codes, scales, outer, scaling)

    def emit_codes(self, writer: "NodeWriter", codes: "Value", scaling: Scaling) -> "Value":
        assert scaling.scale is not None
        scales = writer.constant("scale", scaling.scale.astype(_SCALES.dtype))
        outer = writer.constant("outer_scale", np.array(scaling.outer, np.float32))
        return _dequantized(writer, codes, scales, outer, scaling)

    def lift(self, pair: QdqPair) -> Lifted | None:
        network, node = pair.network, pair.dequantize
        scales = QdqPair.ending_at(network.producer.get(node.inputs[1]), network)
        if pair.element != self.element or scales is None or node.attribute("block_size") != self.block:
            return None
        outer, axis = scales.operand(scales.dequantize, 1), node.attribute("axis", 1)
        if outer is None or outer.size != 1:
            return None
        if pair.computes_scales(_DYNAMIC):
            is_matched = (
                pair.first.outputs[1] == scales.source
                and (pair.first.attribute("axis", -1), pair.first.attribute("block_size")) == (axis, self.block)
                and np.array_equal(np.ravel(pair.operand(pair.first, 1)), outer.ravel(), equal_nan=True)  # type: ignore[arg-type]
            )
            return Lifted(self, pair.source, self.activation_scaling(outer.reshape(()), axis)) if is_matched else None
        values, inner = pair.operand(pair.first, 0), _SCALES.lift(scales)
        if values is None or inner is None or inner.codes is None:
            return None
        scaling = Scaling(inner.codes.astype(np.float32), axis, self.block, outer=float(outer.item()))
        if not scaling.fits(values.shape) or (pair.quantize and pair.quantize.inputs[1:2] != node.inputs[1:2]):
            return None
        return Lifted(self, pair.source, scaling, self.encode(values, scaling) if pair.quantize else values)


def _dequantized(writer: "NodeWriter", codes: "Value", scales: "Value", outer: "Value", scaling: Scaling) -> "Value":
    steps = writer.node("DequantizeLinear", [scales, outer], "steps", fp32=True).outputs[0]
    return writer.node(
        "DequantizeLinear", [codes, steps], "dequantized", fp32=True, axis=scaling.axis, block_size=scaling.block
    ).outputs[0]
