"""Turning some of a network's nodes back into an ONNX model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from int8doctor.graph.network import Array, Network, Tensors

# Shape inference and onnxruntime need the values of shape-like constants, which are all small.
_INLINE_ELEMENTS = 256
_IR_VERSION = 8


@dataclass(frozen=True)
class Assembly:
    model: onnx.ModelProto
    weights: dict[str, Array]
    """The large constants. The model only declares them, so it stays small and under protobuf's 2 GB."""


def typed(name: str, dtype: str | np.dtype, shape: Sequence[int | None] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def assemble(
    network: Network,
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[str],
    constants: Tensors,
) -> Assembly:
    """A model of `nodes`, which holds all of `constants`."""
    graph = helper.make_graph(nodes, "graph", list(inputs), [onnx.ValueInfoProto(name=n) for n in outputs])
    weights = {}
    for name, values in constants.items():
        if values.size <= _INLINE_ELEMENTS or values.dtype not in (np.float32, np.int8):
            graph.initializer.append(numpy_helper.from_array(values, name))
            continue
        weights[name] = values
        declared = graph.initializer.add(
            name=name, data_type=helper.np_dtype_to_tensor_dtype(values.dtype), dims=values.shape
        )
        declared.data_location = onnx.TensorProto.EXTERNAL
        declared.external_data.add(key="location", value="in-memory")
    versions = {entry.domain: entry.version for entry in network.shell.opset_import} | {"": network.opset}
    domains = {"", *(node.domain for node in nodes)}
    if any(attribute.HasField("g") for node in nodes for attribute in node.attribute):
        domains.update(versions)
    opsets = [helper.make_opsetid(domain, versions.get(domain, 1)) for domain in sorted(domains)]
    return Assembly(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), weights)


def constants_read(names: Iterable[str], constants: Mapping[str, Array]) -> dict[str, Array]:
    return {name: constants[name] for name in names if name in constants}


def assemble_whole(network: Network, inputs: Iterable[onnx.ValueInfoProto]) -> Assembly:
    return assemble(network, [node.proto for node in network.nodes], inputs, network.outputs, network.constants)
