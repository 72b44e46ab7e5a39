"""Which layers TensorRT runs in INT8 given a table of scales, and so which tensors it rounds."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from int8doctor.graph import ops
from int8doctor.graph.groups import Group
from int8doctor.graph.network import Network
from int8doctor.graph.plan import Plan, Quantizer, Rounding
from int8doctor.graph.shapes import Shapes
from int8doctor.records.scales import ScaleTable

# These calibrate before fusion, and a build then wants a range for the tensors inside groups too.
_BEFORE_FUSION = ("EntropyCalibration2", "MinMaxCalibration")


@dataclass(frozen=True, eq=False)
class Layout:
    """A network and its fused groups."""

    network: Network
    shapes: Shapes
    groups: tuple[Group, ...]

    def activations(self) -> list[str]:
        """The float tensors that calibration gives a range, in graph order."""
        network = self.network
        names = [*(spec.name for spec in network.inputs), *network.producer]
        return [name for name in names if name in network.varying and name not in self.shapes.not_float]

    def boundaries(self) -> list[str]:
        """The activations between groups, in graph order."""
        names = [*(spec.name for spec in self.network.inputs), *(n for g in self.groups for n in g.outputs)]
        return [name for name in names if name not in self.shapes.not_float]


def completed_scales(network: Network, scales: Mapping[str, float]) -> dict[str, float]:
    """With the entries that a parser may leave out: a view and its source hold the same values."""
    complete = dict(scales)
    views = [(node.inputs[0], node.id) for node in network.nodes if node.op in ops.VIEWS]
    for known, other in (*views, *((view, source) for source, view in reversed(views))):
        if known in complete:
            complete.setdefault(other, complete[known])
    return complete


def wants_int8(group: Group, network: Network) -> bool:
    """Weighted layers do, except behind a Softmax, where they decode and TensorRT stays in float."""
    source = network.producer.get(group.inputs[0]) if group.macs else None
    while source and source.op in ops.SHUFFLES:
        source = network.producer.get(source.inputs[0])
    return group.macs > 0 and not (source and source.op == "Softmax")


def missing_ranges(layout: Layout, table: ScaleTable) -> dict[Group, tuple[str, ...]]:
    """For each weighted layer that lacks ranges, the tensors that keep it out of INT8."""
    scales = completed_scales(layout.network, table.scales)
    missing = {}
    for group in layout.groups:
        if not wants_int8(group, layout.network):
            continue
        needed = [group.inputs[0]]
        if table.algorithm in _BEFORE_FUSION:
            needed += [node.id for node in group.nodes]
        if names := tuple(name for name in needed if name not in scales):
            missing[group] = names
    return missing


def place(layout: Layout, table: ScaleTable, in_float: Collection[Group] = ()) -> Plan:
    """The plan of an implicit INT8 build that keeps the groups `in_float` out of INT8."""
    network = layout.network
    scales = completed_scales(network, table.scales)
    able = _able_to_run_int8(layout, scales, {*in_float, *missing_ranges(layout, table)})

    int8: list[Group] = []
    wanted: set[str] = set()
    rounded_for: dict[str, list[Group]] = defaultdict(list)
    for group in reversed(layout.groups):
        writes_int8 = not wanted.isdisjoint(group.outputs)
        if group not in able or not (group.macs or writes_int8):
            continue
        int8.append(group)
        # A kernel reads its residual in the type that it writes.
        reads = [name for name in (group.inputs if writes_int8 else group.inputs[:1]) if name in scales]
        wanted.update(reads)
        # A Concat's producers write straight into it, at its scale.
        for name in reads if group.head.op != "Concat" else ():
            rounded_for[name].append(group)
    return plan_of(layout, scales, int8, rounded_for)


def _able_to_run_int8(layout: Layout, scales: Mapping[str, float], excluded: set[Group]) -> set[Group]:
    network = layout.network
    inputs = {spec.name for spec in network.inputs} - layout.shapes.not_float
    able: set[Group] = set()
    from_int8: set[str] = set()
    for group in layout.groups:
        op = group.head.op
        if group.macs:
            fits = wants_int8(group, network)
        elif op == "Concat":
            fits = not from_int8.isdisjoint(group.inputs)
        else:
            sources = [name in from_int8 or (name in inputs and op in ops.MOVES) for name in group.inputs]
            fits = op in ops.INT8_WEIGHTLESS and all(sources) and all(name in scales for name in group.inputs)
        if fits and group not in excluded and layout.shapes.not_float.isdisjoint(group.outputs):
            able.add(group)
            from_int8.update(group.outputs)
    return able


def plan_of(
    layout: Layout,
    scales: Mapping[str, float],
    int8: Collection[Group],
    rounded_for: Mapping[str, Sequence[Group]],
) -> Plan:
    """A layer that writes INT8 does so for all readers; a float tensor is rounded only for INT8 ones."""
    int8_nodes = frozenset(node.id for group in int8 for node in group.nodes)
    roundings = []
    for name in filter(rounded_for.__contains__, layout.boundaries()):
        producer = layout.network.producer.get(name)
        readers = [node for node in layout.network.consumers[name] if name in node.inputs]
        if not (producer and producer.id in int8_nodes):
            readers = [node for node in readers if any(node in group.nodes for group in rounded_for[name])]
        ids = frozenset(node.id for node in readers if node.op not in ops.SHAPE_READERS)
        if ids:
            roundings.append(Rounding(name, Quantizer(scales[name]), ids))
    return Plan(tuple(roundings), {group.head.id: None for group in int8 if group.macs}, int8_nodes)
