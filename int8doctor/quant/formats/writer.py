"""Adding a quantizer's nodes to a graph. Formats name it only as a type, since onnx-ir is slow to import."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import helper

from int8doctor.graph.network import Array, fresh_name
from int8doctor.quant.formats.scaling import Scaling

TRT_DOMAIN = "trt"
KEEPS_FP32 = "keeps_fp32"
"""In a node's `meta`: its scales are too small or too exact for FP16."""

Value = ir.Value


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
        self, value: ir.Value, scaling: Scaling, element: int, stored: bool = False, typed_by_zero: bool = True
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
            operands.append(self.constant("zero", np.zeros(scale.shape, helper.tensor_dtype_to_np_dtype(element))))
        attributes: dict[str, Any] = {"axis": scaling.axis} if has_axis else {}
        attributes |= {"block_size": scaling.block} if scaling.block else {}
        if not stored:
            typed = attributes if len(operands) > 1 else {**attributes, "output_dtype": element}
            value = self.node("QuantizeLinear", [value, *operands], "quantized", **typed).outputs[0]
        return self.node("DequantizeLinear", [value, *operands], "dequantized", **attributes).outputs[0]
