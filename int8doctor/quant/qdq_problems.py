"""The quantization nodes that TensorRT's parser or builder would reject."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from int8doctor.graph import ops
from int8doctor.graph.constants import constant_value
from int8doctor.graph.network import Network, Node, output_axis
from int8doctor.quant.lift import Parameters, is_dequantize, is_quantize
from int8doctor.records.model import QdqProblem

_INTEGER_PREFIXES = ("QLinear", "DynamicQuantize", "QGemm", "QAttention", "QOrdered", "QEmbed")


def is_integer_operator(node: Node) -> bool:
    return node.proto.op_type.startswith(_INTEGER_PREFIXES) or "Integer" in node.proto.op_type


def is_quantized(network: Network) -> bool:
    return any(is_quantize(node) or is_dequantize(node) or is_integer_operator(node) for node in network.nodes)


def qdq_problems(network: Network) -> tuple[QdqProblem, ...]:
    nodes: dict[Any, list[Node]] = defaultdict(list)
    for node in network.nodes:
        if is_integer_operator(node):
            nodes["operator"].append(node)
        elif is_quantize(node) or is_dequantize(node):
            for kind in _problems_of(node, network):
                nodes[kind].append(node)
    return tuple(
        QdqProblem(
            kind,
            tuple(network.layer_names[node] for node in found),
            ", ".join(sorted({node.op for node in found})),
        )
        for kind, found in nodes.items()
    )


def _problems_of(node: Node, network: Network) -> Iterator[str]:
    if node.inputs[1] not in network.fixed:
        yield "operator"
    parameters = Parameters.of(node, network)
    if parameters is None:
        return
    stored = constant_value(network, node.inputs[0]) if node.inputs[0] in network.constants else None
    if is_dequantize(node) and stored is not None and stored.dtype == np.int32:
        yield "int32-bias"
        return
    if not np.all(np.isfinite(parameters.scale) & (parameters.scale > 0)):
        yield "scale"
    if parameters.zero_point.any():
        yield "zero-point"
    elif parameters.zero_point.dtype == np.uint8 and len(node.inputs) > 2:
        yield "uint8"
    if parameters.scale.size > 1:
        if node.inputs[0] in network.varying:
            yield "activation-axis"
        elif is_dequantize(node) and _has_wrong_axis(node, network):
            yield "axis"


def _has_wrong_axis(dequantize: Node, network: Network) -> bool:
    source = network.producer.get(dequantize.inputs[0])
    weights = constant_value(network, (source if source and is_quantize(source) else dequantize).inputs[0])
    axis = dequantize.attribute("axis")
    if weights is None or weights.ndim < 2:
        return False
    # With no axis, ONNX takes 1 and TensorRT takes 0, so one of them is wrong.
    return axis is None or any(
        axis % weights.ndim != output_axis(reader, weights)
        for reader in network.consumers[dequantize.id]
        if reader.op in ops.WEIGHTED
    )
