"""Where the search starts for each format, and its steps in order of what they cost the user."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.statistics import gather
from int8doctor.repair.range_sets import GIVEN, range_sets
from int8doctor.repair.search import Step
from int8doctor.repair.steps.float_layers import float_layers
from int8doctor.repair.steps.tune_ranges import tune_ranges
from int8doctor.repair.trial import Attempt

_NAMES = {
    GIVEN: "the given ranges, faults mended",
    "entropy": "entropy ranges",
    "minmax": "min-max ranges",
    "percentile": "percentile ranges",
    "mse": "least-squares ranges",
}


@dataclass(frozen=True)
class Route:
    starts: Iterable[tuple[str, Attempt]]
    """By the name of its row in the report."""
    steps: Sequence[Step]
    familiar: str | None = None
    """The start that is closest to what the user has, and so wins a near tie."""


def int8_route(evaluator: Evaluator, batches: Sequence[int], percentile: float) -> Route:
    reference, model = evaluator.reference, evaluator.reference.model
    distributions = gather(evaluator, batches, set(reference.layout.boundaries()))
    given = None if model.scales_are_foreign else model.table
    sets = range_sets(model.layout, distributions, given, percentile, reference.count(batches))
    blank = Attempt(reference.unquantized, {name: values.top for name, values in distributions.items()})
    tuning = partial(tune_ranges, rivals=(sets["minmax"], sets["percentile"], sets["mse"]))
    starts = [(_NAMES[name], blank.placed(ranges=ranges)) for name, ranges in sets.items()]
    return Route(starts, (tuning, float_layers), _NAMES[GIVEN])
