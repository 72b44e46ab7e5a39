"""The sessions that give FP32 results."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs

from int8doctor.backends.sessions import can_run
from int8doctor.backends.whole import WholeRun
from int8doctor.errors import InputError
from int8doctor.graph.fusion import FusedLayer
from int8doctor.graph.layout import Layout
from int8doctor.graph.network import Array, Network, Tensors
from int8doctor.graph.plugins import upstream_of_plugins
from int8doctor.quant.plan import Plan

Run = Callable[[Tensors], dict[str, Array]]


def watching_run(layout: Layout, outputs: Sequence[str], provider: str) -> Run:
    """Gives the outputs, and enough of each tensor between layers to know its peak."""
    maps = {name for layer in layout.layers if _is_rectified_map(layer, layout.network) for name in layer.outputs}
    tensors = list(dict.fromkeys([*layout.boundaries(), *outputs]))
    return WholeRun(layout.network, Plan(), provider, tensors, maps.difference(outputs))


def external_run(external: Network, ours: Network, outputs: Sequence[str], provider: str) -> Run:
    """The model of --reference, fed and read under our names."""
    theirs, _ = upstream_of_plugins(external, can_run)
    inputs = _paired([spec.name for spec in theirs.inputs], [spec.name for spec in ours.inputs], "inputs")
    sources = _paired(outputs, theirs.outputs, "outputs")
    specs = {spec.name: spec for spec in ours.inputs}
    resized = tuple(structs.replace(specs[source], name=name) for name, source in inputs.items())
    run = WholeRun(replace(theirs, inputs=resized), Plan(), provider)

    def renamed(feed: Tensors) -> dict[str, Array]:
        results = run({name: feed[source] for name, source in inputs.items()})
        return {name: results[source] for name, source in sources.items()}

    return renamed


def _is_rectified_map(layer: FusedLayer, network: Network) -> bool:
    """A convolution whose output cannot be negative, so that its maximum is its peak."""
    last = layer.nodes[-1]
    floor = last.attribute("min") if len(last.inputs) < 2 else network.constants.get(last.inputs[1])
    clips_at_zero = last.op == "Clip" and floor is not None and bool(floor >= 0)
    return layer.head.op == "Conv" and (last.op == "Relu" or clips_at_zero)


def _paired(wanted: Sequence[str], offered: Sequence[str], what: str) -> dict[str, str]:
    """By name where the names agree, otherwise by position."""
    if set(wanted) <= set(offered):
        return {name: name for name in wanted}
    if len(wanted) != len(offered):
        raise InputError(f"the reference has other {what} than the model; give the model that was quantized")
    return dict(zip(wanted, offered, strict=True))
