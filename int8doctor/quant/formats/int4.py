"""INT4: weights only, with a scale for each block along the axis that is summed over."""

from onnx import TensorProto

from int8doctor.graph.network import Array, Node
from int8doctor.quant.formats.format import Lifted, input_axis
from int8doctor.quant.formats.integer import IntegerFormat
from int8doctor.quant.formats.pair import QdqPair


class Int4(IntegerFormat):
    name = "int4"
    element = TensorProto.INT4
    opset = 21
    layers = "matrix multiplies over a multiple of 64 values"
    block = 64
    """The finer of the two sizes that TensorRT takes. A model's own blocks may hold 128."""
    wider = "int8"
    rounds_activations = False
    stores_codes = True

    def suits(self, node: Node, weights: Array) -> bool:
        """Two codes share a byte, so TensorRT wants an even number of channels."""
        return super().suits(node, weights) and weights.shape[1 - input_axis(node, weights)] % 2 == 0

    def lift(self, pair: QdqPair) -> Lifted | None:
        return self._lift_linear(pair) if pair.element in (TensorProto.INT4, TensorProto.UINT4) else None
