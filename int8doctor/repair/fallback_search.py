"""Finding the cheapest set of layers to leave in float. It knows layers only by their cost."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

Layer = TypeVar("Layer", bound=Hashable)

_MOST_PRUNING_TRIALS = 24


@dataclass(frozen=True)
class NoiseSource(Generic[Layer]):
    """Output noise that goes away once all of these layers are in float."""

    layers: frozenset[Layer]
    noise: float


@dataclass
class Search(Generic[Layer]):
    chosen: frozenset[Layer] = frozenset()
    stopped: Literal["minimal", "out-of-trials", "out-of-reach"] = "out-of-reach"
    """It is minimal when each single member was dropped, and that missed the goal."""
    trace: dict[frozenset[Layer], float] = field(default_factory=dict)
    """The margin over the goal of each set that was tried, in order."""


def search_fallback(
    sources: Sequence[NoiseSource[Layer]],
    cost: Mapping[Layer, float],
    budget: float,
    margin_of: Callable[[frozenset[Layer]], float],
) -> Search[Layer]:
    """A set meets the goal when its margin is not negative. Out of reach, the best set tried is chosen."""
    search: Search[Layer] = Search()

    def meets_goal(layers: frozenset[Layer]) -> bool:
        if layers not in search.trace:
            search.trace[layers] = margin_of(layers)
        return search.trace[layers] >= 0

    candidates = list(_growing_sets(sources, cost, budget))
    found = _first_to_meet(candidates, meets_goal)
    if found is None:
        search.chosen = max(search.trace, key=search.trace.__getitem__, default=frozenset())
        return search

    search.chosen, search.stopped = found, "minimal"
    limit = len(search.trace) + _MOST_PRUNING_TRIALS
    # `cost` lists layers in a fixed order, which settles ties.
    by_cost = [layer for layer in sorted(cost, key=cost.__getitem__, reverse=True) if layer in found]
    pruned = True
    while pruned:
        pruned = False
        for layer in by_cost:
            if layer not in search.chosen:
                continue
            if len(search.trace) >= limit:
                search.stopped = "out-of-trials"
                return search
            if meets_goal(search.chosen - {layer}):
                search.chosen, pruned = search.chosen - {layer}, True
    return search


def _growing_sets(
    sources: Sequence[NoiseSource[Layer]], cost: Mapping[Layer, float], budget: float
) -> Iterator[frozenset[Layer]]:
    """Each set adds the layers that remove the most noise for their cost. Noises are taken to add up."""
    chosen: frozenset[Layer] = frozenset()
    remaining = list(sources)

    def price(layers: frozenset[Layer]) -> float:
        return sum(sorted(cost[layer] for layer in layers))

    def worth(source: NoiseSource[Layer]) -> float:
        after = chosen | source.layers
        return sum(other.noise for other in remaining if other.layers <= after) / price(
            source.layers - chosen
        )

    while affordable := [source for source in remaining if price(chosen | source.layers) <= budget]:
        chosen |= max(affordable, key=worth).layers
        remaining = [source for source in remaining if not source.layers <= chosen]
        yield chosen


def _first_to_meet(
    candidates: Sequence[frozenset[Layer]], meets_goal: Callable[[frozenset[Layer]], bool]
) -> frozenset[Layer] | None:
    """Doubling steps, then bisection."""
    low, high = -1, 0
    while high < len(candidates) and not meets_goal(candidates[high]):
        if high == len(candidates) - 1:
            return None
        low, high = high, min(2 * high + 1, len(candidates) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if meets_goal(candidates[middle]) else (middle, high)
    return candidates[high] if candidates else None
