"""What a build must be told so that it keeps a plan's float layers out of INT8."""

from collections.abc import Collection, Mapping

from int8doctor.graph.fusion import FusedLayer
from int8doctor.graph.layout import Layout
from int8doctor.graph.network import Node
from int8doctor.quant.float_layers import left_int8, overflows_fp16
from int8doctor.quant.plan import Plan
from int8doctor.records.device import Target
from int8doctor.records.repair import Fallback, FloatLayer, PinnedNode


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
