"""Finding the cheapest set of layers to leave in float. It knows layers only by their share of the work."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Layer = TypeVar("Layer", bound=Hashable)


@dataclass(frozen=True)
class NoiseSource(Generic[Layer]):
    """Output noise that goes away once all of these layers are in float."""

    layers: frozenset[Layer]
    noise: float


@dataclass(frozen=True)
class Search(Generic[Layer]):
    chosen: frozenset[Layer]
    stopped: Literal["minimal", "out-of-trials", "out-of-reach"]
    """It is minimal when each single member was dropped, and that missed the goal."""
    trace: dict[frozenset[Layer], float]
    """The overshoot of each set that was tried, in order."""


def search_fallback(
    sources: Sequence[NoiseSource[Layer]],
    shares: Mapping[Layer, float],
    switch_cost: float,
    budget: float,
    overshoot: Callable[[frozenset[Layer]], float],
    pruning_trials: int,
) -> Search[Layer]:
    """`overshoot` is a set's noise over the noise allowed. Out of reach, the best set tried is chosen."""
    trace: dict[frozenset[Layer], float] = {frozenset(): overshoot(frozenset())}

    def meets_goal(layers: frozenset[Layer]) -> bool:
        if layers not in trace:
            trace[layers] = overshoot(layers)
        return trace[layers] <= 1

    growing = list(_growing_sets(sources, shares, switch_cost, budget))
    likely = sum(noise_left * trace[frozenset()] > 1 for _, noise_left in growing)
    chosen = _first_to_meet([layers for layers, _ in growing], likely, meets_goal)
    if chosen is None:
        return Search(min(trace, key=trace.__getitem__), "out-of-reach", trace)

    limit = len(trace) + pruning_trials
    # `shares` lists layers in a fixed order, which settles ties.
    dearest_first = sorted(shares, key=shares.__getitem__, reverse=True)
    while untried := [layer for layer in dearest_first if layer in chosen and trace.get(chosen - {layer}, 0) <= 1]:
        if len(trace) >= limit:
            return Search(chosen, "out-of-trials", trace)
        if meets_goal(chosen - {untried[0]}):
            chosen -= {untried[0]}
        # What could not go from a larger set is unlikely to go from this one, so it waits.
        dearest_first.append(dearest_first.pop(dearest_first.index(untried[0])))
    return Search(chosen, "minimal", trace)


def _growing_sets(
    sources: Sequence[NoiseSource[Layer]], shares: Mapping[Layer, float], switch_cost: float, budget: float
) -> Iterator[tuple[frozenset[Layer], float]]:
    """Each set adds the layers that remove the most noise for their cost, and comes with the noise left."""
    chosen: frozenset[Layer] = frozenset()
    remaining = list(sources)
    total = sum(source.noise for source in sources) or 1

    def work(layers: frozenset[Layer]) -> float:
        return sum(sorted(shares[layer] for layer in layers))

    def worth(source: NoiseSource[Layer]) -> float:
        added = source.layers - chosen
        removed = sum(other.noise for other in remaining if other.layers - chosen <= added)
        return removed / (work(added) + switch_cost * len(added))

    while affordable := [source for source in remaining if work(chosen | source.layers) <= budget]:
        chosen |= max(affordable, key=worth).layers
        remaining = [source for source in remaining if not source.layers <= chosen]
        yield chosen, sum(source.noise for source in remaining) / total


def _first_to_meet(
    candidates: Sequence[frozenset[Layer]], likely: int, meets_goal: Callable[[frozenset[Layer]], bool]
) -> frozenset[Layer] | None:
    """Doubling steps from the likely one, then bisection."""
    last = len(candidates) - 1
    low, high = -1, min(likely, last)
    while high > low and not meets_goal(candidates[high]):
        low, high = high, min(2 * high + 1, last)
    if high == low:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if meets_goal(candidates[middle]) else (middle, high)
    return candidates[high]
