"""Telling what each output is for, from its shape and values, and choosing its metrics."""

import numpy as np

from int8doctor.config import EVERY_OUTPUT
from int8doctor.errors import InputError
from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics.classification import classification_metrics
from int8doctor.metrics.context import TaskContext, named
from int8doctor.metrics.detection import detection_metrics
from int8doctor.metrics.embedding import embedding_metrics
from int8doctor.metrics.features import feature_metrics
from int8doctor.metrics.measures import sums_to_one
from int8doctor.metrics.metric import Metric
from int8doctor.metrics.segmentation import is_mask, segmentation_metrics
from int8doctor.records.comparison import Task

_SMALLEST_EMBEDDING = 64
_BUILDERS = {
    "classification": classification_metrics,
    "embedding": embedding_metrics,
    "segmentation": segmentation_metrics,
    "other": feature_metrics,
}


def choose_metrics(context: TaskContext) -> list[Metric]:
    outputs = {name: values for name, values in context.outputs[0].items() if values.size}
    forced, labelled = context.asked.tasks.get(EVERY_OUTPUT), context.samples.labels is not None
    metrics: list[Metric] = []
    covered: set[str] = set()
    if forced in (None, "detection"):
        metrics, covered = detection_metrics(list(outputs), context, forced is not None)
    for name, values in outputs.items():
        if name not in covered:
            task = forced if forced and _suits(forced, values) else _guess(name, values, context.inputs, labelled)
            metrics += _BUILDERS[task](name, context)
    if forced and all(metric.task != forced for metric in metrics):
        shapes = ", ".join(f"`{name}` {list(values.shape)}" for name, values in outputs.items())
        raise InputError(f"no output has a shape that suits --task {forced}: {shapes}; try --task other")
    return metrics


def _suits(task: str, values: Array) -> bool:
    return task != "detection" and (task != "segmentation" or values.squeeze().ndim in (2, 3))


def _guess(name: str, values: Array, inputs: Tensors, labelled: bool) -> Task:
    squeezed = values.squeeze()
    if is_mask(name, squeezed, inputs):
        return "segmentation"
    if values.dtype.kind != "f" or (values.size == 1 and labelled):
        return "classification"
    if squeezed.ndim != 1:
        return "classification" if squeezed.ndim == 2 and sums_to_one(squeezed, 1) else "other"
    if sums_to_one(squeezed, 0):
        return "classification"
    if named(name, "embed|feat|pool|descriptor") or abs(np.linalg.norm(squeezed) - 1) < 1e-3:
        return "embedding"
    if labelled or named(name, "logit|prob|class|cls|score"):
        return "classification"
    if named(name, "box|coord|landmark|point|pose|reg"):
        return "other"
    # Networks are built in multiples of 32, while the number of classes is whatever the data has.
    return "embedding" if squeezed.size >= _SMALLEST_EMBEDDING and squeezed.size % 32 == 0 else "classification"
