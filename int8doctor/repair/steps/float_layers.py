"""Leaving the fewest and cheapest layers in float."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from int8doctor.graph.fusion import FusedLayer
from int8doctor.repair.blame import noise_sources
from int8doctor.repair.fallback_search import NoiseSource, search_fallback
from int8doctor.repair.search import Search
from int8doctor.repair.trial import Attempt, Trial

_SWITCH_COST = 0.002
"""Even a layer without weights costs reformats when it leaves INT8."""


def float_layers(start: Trial, search: Search) -> Iterator[Trial]:
    def moved(layers: frozenset[FusedLayer]) -> Attempt:
        return start.attempt.placed(in_float=start.attempt.in_float | {layer.head.id for layer in layers})

    if not search.meets_goal(start):
        yield move_fewest(start, search, noise_sources(start, search), moved, "layers in float")


def move_fewest(
    start: Trial,
    search: Search,
    sources: Sequence[NoiseSource[FusedLayer]],
    moved: Callable[[frozenset[FusedLayer]], Attempt],
    step: str,
) -> Trial:
    """The cheapest set of layers that meets the goal once `moved` has given them more precision."""
    layers = start.candidate.layout.layers
    total = max(1, sum(layer.macs for layer in layers))
    trials = {frozenset[FusedLayer](): start}

    def overshoot(chosen: frozenset[FusedLayer]) -> float:
        if chosen not in trials:
            trials[chosen] = search.score(step, moved(chosen))
        return search.overshoot(trials[chosen])

    shares = {layer: layer.macs / total for layer in layers}
    budget = start.outcome.share - search.goal.least_share
    found = search_fallback(sources, shares, _SWITCH_COST, budget, overshoot, search.evaluator.affordable(8, 40))
    best = trials[found.chosen]
    if found.stopped == "out-of-reach":  # with the reserve; the bare goal may still have been met
        met = [trial for trial in trials.values() if search.goal.is_met(trial.outcome)]
        best = max(met, key=lambda trial: trial.outcome.share, default=best)
    return replace(best, minimal=found.stopped == "minimal")
