"""One way of scoring one part of a network's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics.measures import Fraction
from int8doctor.records.comparison import Task

THRESHOLDS: dict[Task, float] = {
    "classification": 0.90,
    "embedding": 0.95,
    "detection": 0.85,
    "segmentation": 0.90,
    "other": 0.99,
}


@dataclass(frozen=True, eq=False)
class Judge:
    """Its functions take one sample's outputs, without the batch axis."""

    output: str
    task: Task
    metric: str
    score: Callable[[Tensors, Tensors], Fraction]
    view: Callable[[Tensors], Array]
    """The values whose noise stands for harm. Unlike the score, noise is smooth enough to rank layers by."""
    counts_events: bool = False
    label: Callable[[Tensors], Array] | None = None


def is_probability(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1 + 1e-4)


def sums_to_one(values: Array, axis: int) -> bool:
    return values.shape[axis] > 1 and is_probability(values) and bool(abs(values.sum(axis) - 1).max() < 0.02)
