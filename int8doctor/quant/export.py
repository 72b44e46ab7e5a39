"""Writing a plan into its network as the Q/DQ nodes that TensorRT reads."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from int8doctor.errors import InputError
from int8doctor.graph.assemble import assemble_whole
from int8doctor.graph.network import Array, Network, fresh_name, output_axis
from int8doctor.quant.plan import Plan, Rounding, weight_scales
from int8doctor.quant.retype import retype

_PER_CHANNEL_OPSET = 13
_FP16_SCALE_OPSET = 19
_IR_VERSION_OF_OPSET = {_PER_CHANNEL_OPSET: 7, _FP16_SCALE_OPSET: 9}
_UNCONVERTED_DOMAIN = "int8doctor.plugin"
_LARGEST_SINGLE_FILE = 1800 << 20


def to_qdq(network: Network, plan: Plan, fp16_except: Collection[str] | None = None) -> ir.Model:
    """With `fp16_except`, the float remainder is typed FP16, apart from the nodes with those ids."""
    model = _float_model(network, _PER_CHANNEL_OPSET if fp16_except is None else _FP16_SCALE_OPSET)
    editor = _Editor(model.graph, network)
    for rounding in plan.roundings:
        editor.round_activation(rounding)
    for node_id in plan.weights:
        editor.round_weights(node_id)
    model.graph.sort()
    retype(model.graph, network, fp16_except, editor.taken)
    return model


def save(model: ir.Model, path: Path) -> None:
    """Weights that protobuf cannot hold go into a `.data` file beside the model."""
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(model, path, "protobuf", f"{path.name}.data" if size > _LARGEST_SINGLE_FILE else None)


def _float_model(network: Network, least_opset: int) -> ir.Model:
    shell = onnx.ModelProto()
    shell.CopyFrom(network.shell)
    for value in (*shell.graph.input, *shell.graph.output):
        if value.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assembly = assemble_whole(network, shell.graph.input)
    proto = assembly.model
    del proto.graph.output[:]
    proto.graph.output.extend(shell.graph.output)
    proto.graph.name = shell.graph.name
    if network.opset < least_opset:
        proto = _upgraded(proto, network.opset, least_opset)
    shell.ClearField("graph")
    shell.ClearField("opset_import")
    proto.MergeFrom(shell)
    proto.ir_version = max(shell.ir_version, _IR_VERSION_OF_OPSET[least_opset])
    del proto.graph.value_info[:]
    model = ir.from_proto(proto)
    for name, values in assembly.weights.items():
        model.graph.initializers[name].const_value = ir.tensor(values, name=name)
    return model


def _upgraded(proto: onnx.ModelProto, opset: int, wanted: int) -> onnx.ModelProto:
    # The converter stops at an unknown operator in ONNX's own domain, where TensorRT's plugins often sit.
    for node in proto.graph.node:
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = _UNCONVERTED_DOMAIN
    opsets = [(entry.domain, entry.version if entry.domain else wanted) for entry in proto.opset_import]
    proto.opset_import.append(onnx.helper.make_opsetid(_UNCONVERTED_DOMAIN, 1))
    try:
        proto = onnx.version_converter.convert_version(proto, wanted)
    except Exception as error:  # it raises several unrelated types
        raise InputError(
            f"Q/DQ needs opset {wanted}, and this model cannot be raised from {opset} "
            f"({str(error).rpartition(': ')[2]}); export it again with opset {wanted} or later"
        ) from error
    for node in proto.graph.node:
        if node.domain == _UNCONVERTED_DOMAIN:
            node.domain = ""
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets)
    return proto


class _Editor:
    def __init__(self, graph: ir.Graph, network: Network) -> None:
        self._graph, self._network = graph, network
        self._values = ir.convenience.create_value_mapping(graph)
        self.taken = {*self._values, *network.file_names}
        self._rounded_weights: dict[tuple[str, int], ir.Value] = {}

    def round_activation(self, rounding: Rounding) -> None:
        value = self._values[rounding.tensor]
        # Raising the opset may put new nodes in front of a reader; they read on its behalf.
        uses = [
            (node, index)
            for node, index in value.uses()
            if node.graph is self._graph
            and ((reader := node.outputs[0].name) in rounding.readers or reader not in self._network.producer)
        ]
        rounded = self._through_qdq(value, np.asarray(rounding.quantizer.step), axis=None)
        for node, index in uses:
            node.replace_input_with(index, rounded)

    def round_weights(self, node_id: str) -> None:
        original, node = self._network.producer[node_id], self._values[node_id].producer()
        name = original.inputs[1]
        weights = self._network.constants[name]
        axis = output_axis(original, weights)
        if (name, axis) not in self._rounded_weights:
            scales = weight_scales(original, weights)
            self._rounded_weights[name, axis] = self._through_qdq(self._values[name], scales, axis)
        assert node
        node.replace_input_with(1, self._rounded_weights[name, axis])

    def _through_qdq(self, value: ir.Value, scale: Array, axis: int | None) -> ir.Value:
        stem = value.name
        operands = [
            self._constant(f"{stem}_scale", scale),
            self._constant(f"{stem}_zero", np.zeros_like(scale, np.int8)),
        ]
        for op, result in (("QuantizeLinear", "quantized"), ("DequantizeLinear", "dequantized")):
            name = fresh_name(f"{stem}_{op}", self.taken)
            node = ir.node(op, [value, *operands], {} if axis is None else {"axis": axis}, name=name)
            value = node.outputs[0]
            value.name = fresh_name(f"{stem}_{result}", self.taken)
            self._graph.append(node)
        return value

    def _constant(self, name: str, values: Array) -> ir.Value:
        name = fresh_name(name, self.taken)
        value = ir.Value(name=name, const_value=ir.tensor(values, name=name))
        self._graph.register_initializer(value)
        return value
