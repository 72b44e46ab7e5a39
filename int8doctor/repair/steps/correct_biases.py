"""Taking the mean shift that rounding causes out of each layer's bias, from the first layer to the last."""

from collections.abc import Iterator, Sequence

import numpy as np

from int8doctor.data.samples import Batch
from int8doctor.graph.channel_flow import is_linear_layer, result_axis
from int8doctor.graph.network import Array, Network, Node
from int8doctor.metrics.padding import real_tokens
from int8doctor.quant.plan import Plan
from int8doctor.repair.rewriting import (
    if_it_helps,
    real_part,
    refitted,
    rounded_layers,
    sweep_batches,
    sweep_of,
    tokens_of,
)
from int8doctor.repair.search import Search
from int8doctor.repair.trial import Trial
from int8doctor.wording import counted

_FEWEST_BATCHES = 3
"""A shift is trusted by how steady it is from batch to batch."""


def correct_biases(start: Trial, search: Search) -> Iterator[Trial]:
    candidate, evaluator = start.candidate, search.evaluator
    network = candidate.layout.network
    fit, _ = search.split()
    places = {node: place for node in rounded_layers(evaluator, candidate) if (place := _bias_of(network, node))}
    (fitting,) = sweep_batches(search, candidate, fit)
    if not places or len(fitting) < _FEWEST_BATCHES:
        return
    exact = _float_means(start, search, list(places), fitting)
    sweep = sweep_of(evaluator, candidate, fitting)
    tokens = tokens_of(evaluator, fitting)
    biases: dict[str, tuple[Node, int, Array]] = {}
    largest = 0.0
    for done, (node, (holder, index)) in enumerate(places.items()):
        evaluator.progress("Correcting biases", done, len(places))
        results = sweep.advance(node.id)
        means = [_channel_means(node, *pair) for pair in zip(results, tokens, strict=True)]
        shift = _steady_part(exact[node] - np.array(means))
        for values in results:
            values += shift.reshape(-1, *[1] * (-result_axis(node, values.ndim) - 1))
        old = network.constants.get(holder.inputs[index], 0) if index < len(holder.inputs) else 0
        along = shift if holder is node else shift.reshape(-1, *[1] * (-result_axis(node, results[0].ndim) - 1))
        biases[node.id] = holder, index, old + along / holder.attribute("beta", 1.0)
        largest = max(largest, float(np.abs(shift).max()) / (start.attempt.peaks.get(node.id) or np.inf))
    evaluator.progress("Correcting biases", len(places), len(places))
    del sweep
    sentence = f"Corrected the biases of {counted(len(biases), 'layer')}, by at most {largest:.2%} of a layer's peak."
    yield from if_it_helps(start, search, "biases corrected", refitted(start.attempt, biases), sentence)


def _bias_of(network: Network, node: Node) -> tuple[Node, int] | None:
    """The node and the input that hold, or can be given, the layer's bias."""
    if not is_linear_layer(network, node):
        return None
    if node.op != "MatMul":
        return (node, 2) if node.attribute("beta", 1.0) else None
    readers = network.consumers[node.id]
    if len(readers) != 1 or readers[0].op != "Add" or node.id in network.outputs:
        return None
    return next(
        ((readers[0], index) for index, name in enumerate(readers[0].inputs) if name in network.constants), None
    )


def _channel_means(node: Node, values: Array, tokens: Array | None) -> Array:
    values = real_part(node, values, tokens)
    axis = result_axis(node, values.ndim) % values.ndim
    return values.mean(tuple(other for other in range(values.ndim) if other != axis))


def _float_means(start: Trial, search: Search, nodes: Sequence[Node], batches: Sequence[int]) -> dict[Node, Array]:
    """Batches by channels for each node, in FP32 and with the constants as they were before any was fitted."""
    exact = start.attempt.restored(start.attempt.unfitted).candidate.with_plan(Plan())
    run = search.evaluator.run(exact, [node.id for node in nodes])

    def work(batch: Batch) -> list[Array]:
        values, tokens = run(batch.feed), real_tokens(batch.feed)
        return [_channel_means(node, values[node.id], tokens) for node in nodes]

    means = zip(*search.evaluator.each(work, batches, "Measuring means"), strict=True)
    return dict(zip(nodes, map(np.array, means), strict=True))


def _steady_part(shifts: Array) -> Array:
    """Each channel's mean over the batches, shrunk towards zero as far as chance could explain it."""
    shifts = np.nan_to_num(shifts.astype(np.float64), posinf=0, neginf=0)
    mean, chance = shifts.mean(0), shifts.var(0, ddof=1) / len(shifts)
    return (mean**3 / (mean**2 + chance + 1e-60)).astype(np.float32)
