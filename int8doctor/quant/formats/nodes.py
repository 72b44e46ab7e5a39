"""The ONNX nodes of a quantizer: reading those of a model, and adding new ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from int8doctor.graph.constants import constant_value
from int8doctor.graph.network import Array, Network, Node, fresh_name
from int8doctor.quant.formats.scaling import Scaling

TRT_DOMAIN = "trt"
KEEPS_FP32 = "keeps_fp32"
"""In a node's `meta`: its scales are too small or too exact for FP16."""

_ELEMENT_OF_PREFIX = {
    "TRT_FP8": DataType.FLOAT8E4M3FN,
    "TRT_MXFP8": DataType.FLOAT8E4M3FN,
    "TRT_INT4": DataType.INT4,
    "TRT_FP4": DataType.FLOAT4E2M1,
}
_PREFIXES = ("", *_ELEMENT_OF_PREFIX)
_QUANTIZE = {f"{prefix}QuantizeLinear" for prefix in _PREFIXES} | {"TRT_FP4DynamicQuantize", "TRT_MXFP8DynamicQuantize"}
_DEQUANTIZE = {f"{prefix}DequantizeLinear" for prefix in _PREFIXES}


@dataclass(frozen=True)
class QdqPair:
    """A dequantizing node, and the quantizing one before it unless the model stores the codes."""

    network: Network
    quantize: Node | None
    dequantize: Node

    @classmethod
    def ending_at(cls, node: Node | None, network: Network) -> "QdqPair | None":
        if node is None or node.proto.op_type not in _DEQUANTIZE or len(node.inputs) < 2:
            return None
        before = network.producer.get(node.inputs[0])
        is_paired = before and before.proto.op_type in _QUANTIZE and before.inputs and before.id == node.inputs[0]
        return cls(network, before if is_paired else None, node)

    @property
    def first(self) -> Node:
        return self.quantize or self.dequantize

    @property
    def source(self) -> str:
        return self.first.inputs[0]

    @property
    def element(self) -> DataType | None:
        """The type of the codes."""
        for prefix, element in _ELEMENT_OF_PREFIX.items():
            if self.first.proto.op_type.startswith(prefix):
                return element
        typed = self.operand(self.first, 2 if self.quantize else 0)
        if typed is not None:
            return DataType.from_numpy(typed.dtype)
        return DataType(self.quantize.attribute("output_dtype") or DataType.UINT8) if self.quantize else None

    def operand(self, node: Node, index: int) -> Array | None:
        return constant_value(self.network, node.inputs[index]) if index < len(node.inputs) else None

    def scaling(self, node: Node) -> Scaling | None:
        """The constant operands of one of the two nodes."""
        scale, zero = self.operand(node, 1), self.operand(node, 2)
        if scale is None or (zero is None and any(node.inputs[2:])):
            return None
        return Scaling(scale, node.attribute("axis", 1), node.attribute("block_size", 0), zero)

    def computes_scales(self, op_type: str) -> bool:
        """Whether its quantizing node is this one, which gives the codes and their scales."""
        return self.first.proto.op_type == op_type and len(self.first.outputs) == 2


class NodeWriter:
    """Adds nodes and constants to a graph, named after the tensor that they serve."""

    def __init__(self, graph: ir.Graph, taken: set[str], stem: str) -> None:
        self._graph, self._taken, self._stem = graph, taken, stem

    def constant(self, role: str, values: Array | ir.LazyTensor) -> ir.Value:
        name = fresh_name(f"{self._stem}_{role}", self._taken)
        value = ir.Value(
            name=name, const_value=values if isinstance(values, ir.LazyTensor) else ir.tensor(np.asarray(values))
        )
        self._graph.register_initializer(value)
        return value

    def node(self, op: str, inputs: Sequence[ir.Value], *roles: str, fp32: bool = False, **attributes: Any) -> ir.Node:
        """It has one output for each of `roles`."""
        domain = TRT_DOMAIN if op.startswith("TRT_") else ""
        if domain:
            self._graph.opset_imports.setdefault(domain, 1)
        name = fresh_name(f"{self._stem}_{op}", self._taken)
        node = ir.node(op, inputs, attributes, domain=domain, num_outputs=len(roles), name=name)
        node.meta[KEEPS_FP32] = fp32
        for value, role in zip(node.outputs, roles, strict=True):
            value.name = fresh_name(f"{self._stem}_{role}", self._taken)
        self._graph.append(node)
        return node

    def linear(
        self, value: ir.Value, scaling: Scaling, element: DataType, stored: bool = False, typed_by_zero: bool = True
    ) -> ir.Value:
        """Standard Q and DQ, or DQ alone when `value` holds the stored codes."""
        assert scaling.scale is not None
        has_axis = scaling.block or scaling.scale.size > 1
        scale = scaling.scale.astype(np.float32).reshape(scaling.scale.shape if has_axis else ())
        operands = [self.constant("scale", scale)]
        if scaling.zero is not None:
            zero = scaling.zero.reshape(()) if scaling.zero.size == 1 else scaling.zero
            operands.append(self.constant("zero", np.broadcast_to(zero, scale.shape).copy()))
        elif typed_by_zero and not stored:
            operands.append(self.constant("zero", np.zeros(scale.shape, element.numpy())))
        attributes: dict[str, Any] = {"axis": scaling.axis} if has_axis else {}
        attributes |= {"block_size": scaling.block} if scaling.block else {}
        if not stored:
            typed = attributes if len(operands) > 1 else {**attributes, "output_dtype": int(element)}
            value = self.node("QuantizeLinear", [value, *operands], "quantized", **typed).outputs[0]
        return self.node("DequantizeLinear", [value, *operands], "dequantized", **attributes).outputs[0]
