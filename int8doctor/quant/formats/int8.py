"""INT8: one scale for an activation, and one for each output channel of the weights."""

import numpy as np
from onnx import TensorProto

from int8doctor.graph.network import Array, Node
from int8doctor.quant.formats.arithmetic import ARRAYS, Arithmetic, Values
from int8doctor.quant.formats.format import Lifted
from int8doctor.quant.formats.integer import IntegerFormat
from int8doctor.quant.formats.pair import QdqPair
from int8doctor.quant.formats.scaling import Scaling

_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_WIDER = (TensorProto.INT16, TensorProto.UINT16, TensorProto.INT32)
"""TensorRT refuses these. Constants in them, such as biases, are still read."""


class Int8(IntegerFormat):
    name = "int8"
    element = TensorProto.INT8
    opset = 13
    layers = "convolutions and matrix multiplies"

    def suits(self, node: Node, weights: Array) -> bool:
        return True

    def round(self, values: Values, scaling: Scaling, on: Arithmetic = ARRAYS) -> Values:
        assert scaling.scale is not None
        return on.round_to_bytes(values, scaling.scale, lowest_step(scaling))

    def lift(self, pair: QdqPair) -> Lifted | None:
        is_constant = pair.source in pair.network.fixed
        return self._lift_linear(pair) if pair.element in _BYTES or (is_constant and pair.element in _WIDER) else None


def lowest_step(scaling: Scaling) -> int:
    """Of an activation, counted from its zero point."""
    zero = np.int8(0) if scaling.zero is None else scaling.zero
    return int(np.iinfo(zero.dtype).min) - int(zero.item())
