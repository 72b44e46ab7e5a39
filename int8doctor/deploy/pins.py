"""What a build must be told so that it keeps a plan's float layers out of INT8."""

from collections.abc import Collection, Mapping

from int8doctor.graph.fusion import FusedLayer
from int8doctor.graph.layout import Layout
from int8doctor.graph.network import Node
from int8doctor.quant.facts import weight_facts
from int8doctor.quant.plan import Plan
from int8doctor.records.device import Target
from int8doctor.records.repair import Fallback, FloatLayer, PinnedNode
from int8doctor.records.scales import FP16_MAX

# Deployment will see larger values than the samples did.
_FP16_HEADROOM = 2


def int8_readers(layout: Layout, plan: Plan) -> dict[str, frozenset[FusedLayer]]:
    """For each rounded tensor, the groups that must all leave INT8 before it stops being rounded."""
    readers: dict[str, set[FusedLayer]] = {name: set() for name in plan.by_tensor}
    for group in layout.layers:
        if group.head.id in plan.int8 and group.head.op != "Concat":
            for name in filter(readers.__contains__, group.inputs):
                readers[name].add(group)
    return {name: frozenset(groups) for name, groups in readers.items()}


def overflows_fp16(layout: Layout, group: FusedLayer, peaks: Mapping[str, float]) -> bool:
    weights = weight_facts(group, layout.network)
    tensors = (*group.inputs, *(name for node in group.nodes for name in node.outputs))
    largest = max([peaks.get(name, 0.0) for name in tensors], default=0.0)
    return largest * _FP16_HEADROOM > FP16_MAX or bool(weights and weights.peak > FP16_MAX)


def left_int8(layout: Layout, all_int8: Plan, plan: Plan) -> list[FusedLayer]:
    """The groups that were moved to float, and the weightless ones that followed them."""
    return [group for group in layout.layers if group.head.id in all_int8.int8 and group.head.id not in plan.int8]


def fallback_of(
    layout: Layout, all_int8: Plan, plan: Plan, peaks: Mapping[str, float], target: Target | None
) -> Fallback:
    """Followers are named too, since TensorRT would be free to keep them in INT8."""
    groups = left_int8(layout, all_int8, plan)
    total = max(1, sum(group.macs for group in layout.layers))
    has_fp16 = not (target and target.fast_fp16 is False)
    layers = tuple(
        FloatLayer(
            layer=group.name,
            nodes=tuple(_pinned(layout, node) for node in group.nodes),
            precision="fp16" if has_fp16 and not overflows_fp16(layout, group, peaks) else "fp32",
            macs_share=round(group.macs / total, 6),
        )
        for group in groups
    )
    return Fallback(layers, tuple(_pinned(layout, node) for node in _float_writers(layout, plan, groups)))


def _float_writers(layout: Layout, plan: Plan, in_float: Collection[FusedLayer]) -> list[Node]:
    unrounded = {name for group in in_float for name in group.inputs if name not in plan.by_tensor}
    return [
        group.nodes[-1]
        for group in layout.layers
        if group.macs and group.head.id in plan.int8 and not unrounded.isdisjoint(group.outputs)
    ]


def _pinned(layout: Layout, node: Node) -> PinnedNode:
    outputs = tuple(name for name in node.outputs if name not in layout.shapes.not_float)
    return PinnedNode(name=layout.network.layer_names[node], onnx_name=node.proto.name, outputs=outputs)
