"""Tensor types and shapes, and the work that they imply."""

import math
from dataclasses import dataclass

import onnx

from int8doctor.graph.assemble import assemble_whole, typed
from int8doctor.graph.network import Network, Node, output_axis
from int8doctor.records.samples import InputSpec

# Only shares of the work are reported, and those hardly depend on the size assumed for dynamic axes.
_ASSUMED_SIZE = 256


@dataclass(frozen=True)
class Shapes:
    of: dict[str, tuple[int, ...]]
    """For the tensors whose every axis is known."""
    not_float: frozenset[str]
    macs: dict[Node, int]
    """Multiply-accumulates of each weighted node."""
    product_macs: dict[Node, int]
    """Those of each matrix multiply of two activations."""
    not_numeric: frozenset[str]
    """Sequences, maps and strings."""


def infer_shapes(network: Network) -> Shapes:
    model = assemble_whole(network, map(_sized, network.inputs)).model
    del model.graph.output[:]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes, not_float, not_numeric = {}, set(), set()
    for value in (*graph.input, *graph.value_info):
        tensor = value.type.tensor_type
        if tensor.elem_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.UNDEFINED):
            not_float.add(value.name)
        if value.type.WhichOneof("value") not in ("tensor_type", None) or tensor.elem_type == onnx.TensorProto.STRING:
            not_numeric.add(value.name)
        if tensor.HasField("shape") and all(axis.dim_value > 0 for axis in tensor.shape.dim):
            shapes[value.name] = tuple(axis.dim_value for axis in tensor.shape.dim)
    macs, product_macs = _macs(network, shapes)
    return Shapes(shapes, frozenset(not_float | not_numeric), macs, product_macs, frozenset(not_numeric))


def _sized(spec: InputSpec) -> onnx.ValueInfoProto:
    if spec.shape is None:
        return typed(spec.name, spec.dtype)
    sizes = [size or (_ASSUMED_SIZE if axis else 1) for axis, size in enumerate(spec.shape)]
    return typed(spec.name, spec.dtype, sizes)


def _macs(network: Network, shapes: dict[str, tuple[int, ...]]) -> tuple[dict[Node, int], dict[Node, int]]:
    macs, products = {}, {}
    # Where inference loses a shape, the layer before is the best guide to how often weights are applied.
    # Attention then pairs every position with every other, over that layer's input width.
    positions, width = 1, 1
    for node in network.nodes:
        weights = network.weights(node)
        if node.op == "MatMul" and network.varying.issuperset(node.inputs):
            first, result = shapes.get(node.inputs[0]), shapes.get(node.id)
            products[node] = first[-1] * math.prod(result) if first and result else positions * positions * width
        if node.op == "Gather" and node.inputs[0] in network.constants and node.inputs[1] in network.varying:
            positions = max(positions, math.prod(shapes.get(node.inputs[1], ())))  # the tokens of an embedding
        if weights is None:
            continue
        if node.op == "ConvTranspose":
            shape, channels = shapes.get(node.inputs[0]), weights.shape[0]
        else:
            shape, channels = shapes.get(node.id), weights.shape[output_axis(node, weights)]
        if shape and channels:
            positions = max(1, math.prod(shape) // channels)
        macs[node] = weights.size * positions
        width = weights.size // max(channels, 1)
    return macs, products
