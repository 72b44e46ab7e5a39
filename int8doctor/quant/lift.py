"""Lifting the Q/DQ nodes out of a model, which leaves a float network and a plan."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper

from int8doctor.graph import ops
from int8doctor.graph.constants import constant_value, fold_weights
from int8doctor.graph.network import Array, Network, Node, fresh_name
from int8doctor.quant.plan import NETWORK_OUTPUT, Plan, Quantizer, Rounding, along_axis
from int8doctor.records.scales import STEPS, ScaleTable

_RELU6 = 6.0
_SIGNED_SOURCES = ops.WEIGHTED | {"Add", "BatchNormalization"}


def is_quantize(node: Node | None) -> bool:
    return node is not None and node.proto.op_type == "QuantizeLinear"


def is_dequantize(node: Node | None) -> bool:
    return node is not None and node.proto.op_type == "DequantizeLinear"


@dataclass(frozen=True)
class Parameters:
    """The constant operands of a Q or DQ node."""

    scale: Array
    zero_point: Array
    axis: int

    @classmethod
    def of(cls, node: Node, network: Network) -> "Parameters | None":
        scale = constant_value(network, node.inputs[1])
        if len(node.inputs) > 2 and node.inputs[2]:
            zero_point = constant_value(network, node.inputs[2])
        else:
            element = node.attribute("output_dtype") if is_quantize(node) else None
            zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(element) if element else np.uint8)
        if scale is None or zero_point is None or zero_point.dtype.kind not in "iu" or scale.ndim > 1:
            return None
        return cls(scale, zero_point, node.attribute("axis", 1))

    def fits(self, values: Array) -> bool:
        has_axis = -values.ndim <= self.axis < values.ndim
        channels = values.shape[self.axis] if has_axis else 1
        return {self.scale.size, self.zero_point.size} <= {1, channels}

    def _spread(self, operand: Array, values: Array) -> Array:
        wide = operand.astype(np.float32)
        return wide.reshape(()) if wide.size == 1 else along_axis(wide, self.axis, values.ndim)

    def quantize(self, values: Array) -> Array:
        limits = np.iinfo(self.zero_point.dtype)
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(np.rint(values / self._spread(self.scale, values)))
        return np.clip(steps + self._spread(self.zero_point, values), limits.min, limits.max)

    def dequantize(self, steps: Array) -> Array:
        centred = steps.astype(np.float32) - self._spread(self.zero_point, steps)
        return np.asarray(centred * np.nan_to_num(self._spread(self.scale, steps), posinf=0, neginf=0))

    def quantizer(self) -> Quantizer | None:
        if self.scale.size > 1 or self.zero_point.size > 1 or self.zero_point.dtype.itemsize > 1:
            return None
        limits, zero = np.iinfo(self.zero_point.dtype), int(self.zero_point.item())
        return Quantizer(float(self.scale.item()), limits.min - zero, limits.max - zero)


def lift(quantized: Network) -> tuple[Network, Plan]:
    """Q/DQ that no plan can express, such as per-channel activations, stays in the network."""
    network, rounded_constants = _lift_constants(quantized)
    weights: dict[str, Array | None] = {}
    for node in network.nodes:
        if node.op in ops.WEIGHTED and node.inputs[1] in network.fixed:
            sources = {node.inputs[1], *(n for a in network.ancestors(node.inputs[1:2]) for n in a.reads)}
            if not sources.isdisjoint(rounded_constants):
                constants = {**network.constants, **rounded_constants}
                if (value := constant_value(network, node.inputs[1], constants)) is not None:
                    weights[node.id] = value
    network, roundings, renamed = _lift_activations(fold_weights(network))
    weights = {renamed.get(node, node): value for node, value in weights.items()}
    plan = Plan(roundings, weights)
    int8 = (
        node.id
        for node in network.nodes
        if (node.id in weights or node.op not in ops.WEIGHTED)
        and (reads := network.data_inputs(node))
        and all(plan.quantizer(name, node.id) for name in reads)
    )
    return network, replace(plan, int8=frozenset(int8))


def table_of(plan: Plan) -> ScaleTable:
    """A plan's ranges, in the form that the rules read."""
    return ScaleTable(format="qdq", scales={r.tensor: r.quantizer.range / STEPS for r in plan.roundings})


def _lift_constants(network: Network) -> tuple[Network, dict[str, Array]]:
    """Dequantized constants become plain ones, unrounded where the model still holds the float values."""
    exact, rounded = {}, {}
    for node in filter(is_dequantize, network.nodes):
        source = network.producer.get(node.inputs[0])
        quantize = source if is_quantize(source) else None
        values = constant_value(network, (quantize or node).inputs[0])
        there, back = Parameters.of(quantize or node, network), Parameters.of(node, network)
        if values is None or not (there and back and there.fits(values) and back.fits(values)):
            continue
        rounded[node.id] = back.dequantize(there.quantize(values) if quantize else values)
        exact[node.id] = values if quantize else rounded[node.id]
    nodes = tuple(node for node in network.nodes if node.id not in exact)
    return replace(network, nodes=nodes, constants={**network.constants, **exact}).pruned(), rounded


def _lift_activations(network: Network) -> tuple[Network, tuple[Rounding, ...], dict[str, str]]:
    """Also returns the new ids of the nodes whose output was renamed."""
    pairs: dict[str, tuple[str, Quantizer]] = {}
    for node in filter(is_dequantize, network.nodes):
        quantize = network.producer.get(node.inputs[0])
        if quantize and is_quantize(quantize) and quantize.inputs[0] in network.varying:
            there, back = Parameters.of(quantize, network), Parameters.of(node, network)
            if there and back and _same(there, back) and (quantizer := there.quantizer()):
                pairs[node.id] = quantize.inputs[0], quantizer

    # A pair leaves an Identity where its result must still exist under its own name.
    kept = {source for source, _ in pairs.values()}.union(*(node.captured for node in network.nodes))
    final: dict[str, str] = {}
    for name in filter(pairs.__contains__, network.outputs):
        source = pairs[name][0]
        if source in network.producer and not {source} & {*network.outputs, *final, *pairs} and name not in kept:
            final[source] = name
        else:
            kept.add(name)
    clamps = _absorbed_clamps(network, pairs)
    taken = set(network.file_names)
    written = final | {name: fresh_name(f"{name}_unclamped", taken) for name in clamps}

    nodes: list[Node] = []
    constants = dict(network.constants)
    readers: dict[tuple[str, Quantizer], set[str]] = defaultdict(set)
    for node in network.nodes:
        if node.id in pairs:
            if node.id not in kept:
                continue
            node = Node.of(helper.make_node("Identity", [node.id], [node.id], node.proto.name))
        sources = [pairs[name][0] if name in pairs else name for name in node.inputs]
        outputs = [written.get(name, name) for name in node.proto.output]
        nodes.append(node.rewired([final.get(name, name) for name in sources], outputs))
        for name in filter(pairs.__contains__, node.inputs):
            source, quantizer = pairs[name]
            if node.op not in ops.SHAPE_READERS:
                readers[final.get(source, source), quantizer].add(nodes[-1].id)
        for name in filter(clamps.__contains__, node.outputs):
            nodes.append(_clamp(written[name], final.get(name, name), clamps[name], network, constants, taken))
    for name in final.values():
        readers[name, pairs[name][1]].add(NETWORK_OUTPUT)

    lifted = replace(network, nodes=tuple(nodes), constants=constants).pruned()
    order = {name: index for index, name in enumerate(lifted.producer)}
    roundings = (Rounding(name, quantizer, frozenset(ids)) for (name, quantizer), ids in readers.items())
    return lifted, tuple(sorted(roundings, key=lambda r: order.get(r.tensor, -1))), written


def _same(first: Parameters, second: Parameters) -> bool:
    same_scale = np.array_equal(first.scale, second.scale, equal_nan=True)
    return same_scale and np.array_equal(first.zero_point, second.zero_point)


def _absorbed_clamps(network: Network, pairs: dict[str, tuple[str, Quantizer]]) -> dict[str, bool]:
    """Tensors whose ReLU was dropped because their quantizer clamps too; True for a ReLU6.

    Without the activation put back, the float network would compute something else.
    """
    clamps = {}
    for source, quantizer in pairs.values():
        producer = network.producer.get(source)
        only_quantized = all(map(is_quantize, network.consumers[source])) and source not in network.outputs
        if quantizer.low == 0 and only_quantized and producer and producer.op in _SIGNED_SOURCES:
            clamps[source] = abs(quantizer.range - _RELU6) < 1e-3
    return clamps


def _clamp(
    source: str, result: str, relu6: bool, network: Network, constants: dict[str, Array], taken: set[str]
) -> Node:
    name = fresh_name(f"{result}_clamp", taken)
    if not relu6:
        return Node.of(helper.make_node("Relu", [source], [result], name))
    if network.opset < 11:
        return Node.of(helper.make_node("Clip", [source], [result], name, min=0.0, max=_RELU6))
    bounds = {fresh_name(f"{name}_bound", taken): np.array(bound, np.float32) for bound in (0, _RELU6)}
    constants.update(bounds)
    return Node.of(helper.make_node("Clip", [source, *bounds], [result], name))
