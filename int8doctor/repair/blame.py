"""How much of a trial's harm each rounded tensor and each layer's weights make."""

from collections.abc import Mapping, Sequence

from int8doctor.diagnose.probes import layers_of, measure_errors, own_part, screened
from int8doctor.graph.fusion import FusedLayer
from int8doctor.quant.float_layers import int8_readers
from int8doctor.repair.fallback_search import NoiseSource
from int8doctor.repair.range_sets import families
from int8doctor.repair.search import Search
from int8doctor.repair.trial import Trial


def _worth_measuring(trial: Trial, search: Search) -> list[FusedLayer]:
    candidate = trial.candidate
    layers = layers_of(search.evaluator.reference.comparable(candidate), candidate.plan)
    return screened(layers, candidate.plan, measure_errors(search.evaluator, candidate, search.batches[:2]))


def tensor_harms(trial: Trial, search: Search, related: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """For the first tensor of each family."""
    plan = trial.candidate.plan
    layers = _worth_measuring(trial, search)
    leaders = [name for layer in layers for name in own_part(plan, layer).by_tensor if name in related]
    plans = [plan.only(related[name]) for name in leaders]
    harms = search.impacts(trial.candidate, plans, search.some_batches(4, 8), "Weighing ranges")
    return dict(zip(leaders, harms, strict=True))


def noise_sources(trial: Trial, search: Search) -> list[NoiseSource[FusedLayer]]:
    layout, plan = trial.candidate.layout, trial.candidate.plan
    related, readers = families(layout, plan, trial.attempt.ranges), int8_readers(layout, plan)
    sources = [
        NoiseSource(frozenset().union(*(readers[member] for member in related[name])), harm)
        for name, harm in tensor_harms(trial, search, related).items()
    ]
    measured = {layer.head.id for layer in _worth_measuring(trial, search) if layer.nodes}
    weighted = [layer for layer in layout.layers if layer.head.id in measured and layer.head.id in plan.weights]
    plans = [plan.only(weights=[layer.head.id]) for layer in weighted]
    harms = search.impacts(trial.candidate, plans, search.some_batches(2, 8), "Weighing weights")
    return [*sources, *(NoiseSource(frozenset([layer]), harm) for layer, harm in zip(weighted, harms, strict=True))]
