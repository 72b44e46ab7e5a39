"""The sets of ranges that `fix` chooses between."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import get_args

from int8doctor.config import Method
from int8doctor.records.scales import STEPS, ScaleTable, usable
from int8doctor.repair.methods import Distribution, choose_range

GIVEN = "given"

# Stricter than what `inspect` calls a fault, so that other samples will not find one either.
_WIDEST = 3.0
_NARROWEST = 1 / 16
_MOST_CLIPPED = 0.03


@dataclass(frozen=True)
class Choice:
    range: float
    method: str


Ranges = dict[str, Choice]


def as_table(ranges: Ranges) -> ScaleTable:
    return ScaleTable(format="tensorrt-cache", scales={name: c.range / STEPS for name, c in ranges.items()})


def candidates(
    distributions: Mapping[str, Distribution],
    given: ScaleTable | None,
    inputs: Collection[str],
    percentile: float,
) -> dict[str, Ranges]:
    """By name: the given ranges with their gross faults mended, and each method's."""
    found: dict[str, Ranges] = {}
    if given:
        found[GIVEN] = {name: _mended(given.range(name), values) for name, values in distributions.items()}
    for method in get_args(Method):
        # An input's range documents the preprocessing, and tensors without a histogram are never rounded.
        found[method] = {
            name: _choice(
                values, "minmax" if name in inputs or not values.counts.size else method, percentile
            )
            for name, values in distributions.items()
        }
    return found


def _choice(distribution: Distribution, method: Method, percentile: float = 100) -> Choice:
    return Choice(choose_range(distribution, method, percentile), method)


def _mended(size: float | None, distribution: Distribution) -> Choice:
    if size is None or not usable(size):
        return _choice(distribution, "minmax")
    fits = distribution.top == 0 or _NARROWEST <= size / distribution.top <= _WIDEST
    if not fits or distribution.clipped_share(size) > _MOST_CLIPPED:
        return _choice(distribution, "minmax")
    return Choice(size, GIVEN)
