"""The part of a network that can be compared."""

from collections.abc import Callable
from dataclasses import replace

from int8doctor.graph.network import Network, Node


def _suppresses_boxes(node: Node) -> bool:
    return node.op == "NonMaxSuppression" or "NMS" in node.op


def upstream_of_plugins(network: Network, can_run: Callable[[Node], bool]) -> tuple[Network, tuple[Node, ...]]:
    """The network up to the nodes that cannot run, with their inputs as outputs; and those nodes.

    ONNX's own NonMaxSuppression ends it too, since its results differ in number and order between runs.
    """
    stops = tuple(node for node in network.nodes if not can_run(node) or _suppresses_boxes(node))
    if not stops:
        return network, ()
    lost: set[str] = set()
    exposed: list[str] = []
    # What follows an NMS only gathers from the boxes and scores that went into it.
    only_nms = all(map(_suppresses_boxes, stops))
    for node in network.nodes:
        if node in stops or not lost.isdisjoint(node.reads):
            lost.update(node.outputs)
            if node in stops or not only_nms:
                exposed += network.data_inputs(node)
    outputs = (name for name in (*network.outputs, *exposed) if name not in lost and name in network.producer)
    return replace(network, outputs=tuple(dict.fromkeys(outputs))).pruned(), stops
