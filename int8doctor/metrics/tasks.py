"""Telling what each output is for, from its shape and values, and choosing its judge."""

import re

import numpy as np

from int8doctor.errors import InputError
from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics import measures
from int8doctor.metrics.detection import detection_judges
from int8doctor.metrics.metric import Judge, is_probability, sums_to_one
from int8doctor.records.comparison import Task

_SMALLEST_EMBEDDING = 64
_SMALLEST_MASK = 16
_CHANNEL_GAP = 8.0
"""Channels whose sizes are this many times apart are judged separately."""
_FLOOR = 1e-7


def choose_judges(outputs: Tensors, inputs: Tensors, forced: Task | None, labelled: bool) -> list[Judge]:
    """`outputs` and `inputs` are one sample's."""
    outputs = {name: values for name, values in outputs.items() if values.size}
    judges: list[Judge] = []
    covered: set[str] = set()
    if forced in (None, "detection"):
        judges, covered = detection_judges(outputs, forced is not None)
    for name, values in outputs.items():
        if name not in covered:
            task = forced if forced and _suits(forced, values) else _guess(name, values, inputs, labelled)
            judges += _BUILDERS[task](name, values)
    if forced and all(judge.task != forced for judge in judges):
        shapes = ", ".join(f"`{name}` {list(values.shape)}" for name, values in outputs.items())
        raise InputError(f"no output has a shape that suits --task {forced}: {shapes}; try --task other")
    return judges


def _suits(task: Task, values: Array) -> bool:
    return task != "detection" and (task != "segmentation" or values.squeeze().ndim in (2, 3))


def _named(name: str, pattern: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None


def _guess(name: str, values: Array, inputs: Tensors, labelled: bool) -> Task:
    squeezed = values.squeeze()
    if _is_mask(name, squeezed, inputs):
        return "segmentation"
    if values.dtype.kind != "f" or (values.size == 1 and labelled):
        return "classification"
    if squeezed.ndim != 1:
        return "classification" if squeezed.ndim == 2 and sums_to_one(squeezed, 1) else "other"
    if sums_to_one(squeezed, 0):
        return "classification"
    if _named(name, "embed|feat|pool|descriptor") or abs(np.linalg.norm(squeezed) - 1) < 1e-3:
        return "embedding"
    if labelled or _named(name, "logit|prob|class|cls|score"):
        return "classification"
    if _named(name, "box|coord|landmark|point|pose|reg"):
        return "other"
    # Networks are built in multiples of 32, while the number of classes is whatever the data has.
    return "embedding" if squeezed.size >= _SMALLEST_EMBEDDING and squeezed.size % 32 == 0 else "classification"


def _is_mask(name: str, values: Array, inputs: Tensors) -> bool:
    images = [image.shape for image in inputs.values() if image.ndim == 3]
    if not images or values.ndim not in (2, 3) or sorted(values.shape)[-2] < _SMALLEST_MASK:
        return False
    if values.dtype.kind != "f":
        return True
    axis = _class_axis(values)
    if (values.ndim == 3 and sums_to_one(values, axis)) or (_named(name, "seg|mask") and "proto" not in name):
        return True
    plane = [size for index, size in enumerate(values.shape) if values.ndim == 2 or index != axis]
    full_size = any(plane in (list(image[1:]), list(image[:2])) for image in images)
    if values.ndim == 2:  # a depth map or a restored image has mid-tones, where a mask has few
        return full_size and is_probability(values) and float(np.mean(abs(values - 0.5) < 0.4)) < 0.2
    like_input = any(sorted(image) == sorted(values.shape) for image in images)
    return full_size and not like_input and not is_probability(values)


def _class_axis(values: Array) -> int:
    first, middle, last = values.shape if values.ndim == 3 else (0, 0, 0)
    return 2 if last < min(first, middle) and middle != last else 0


def _logits(probabilities: Array, axis: int) -> Array:
    """Confident probabilities hide noise that their logarithms show."""
    logs = np.log(np.maximum(probabilities, _FLOOR))
    return logs - logs.mean(axis=axis, keepdims=True)


def _classification(name: str, sample: Array) -> list[Judge]:
    are_labels, is_single = sample.dtype.kind != "f", sample.size == 1
    are_probabilities = not are_labels and not is_single and sums_to_one(sample.squeeze(), -1)
    cut = 0.5 if is_probability(sample) else 0.0

    def label(outputs: Tensors) -> Array:
        values = outputs[name].squeeze()
        if are_labels:
            return values
        return values > cut if is_single else np.where(np.isnan(values).any(-1), -1, values.argmax(-1))

    return [
        Judge(
            name,
            "classification",
            "top-1 agreement",
            lambda reference, other: measures.agreement(label(reference), label(other)),
            lambda outputs: _logits(outputs[name].squeeze(), -1) if are_probabilities else outputs[name],
            counts_events=True,
            label=label,
        )
    ]


def _embedding(name: str, sample: Array) -> list[Judge]:
    def score(reference: Tensors, other: Tensors) -> measures.Fraction:
        return measures.cosine(reference[name], other[name])

    return [Judge(name, "embedding", "mean cosine", score, lambda outputs: outputs[name])]


def _segmentation(name: str, sample: Array) -> list[Judge]:
    squeezed = sample.squeeze()
    axis, are_classes = _class_axis(squeezed), sample.dtype.kind != "f"
    is_binary = squeezed.ndim == 2 and not are_classes
    are_probabilities = not are_classes and is_probability(sample)

    def classes(outputs: Tensors) -> Array:
        values = outputs[name].squeeze()
        if is_binary:
            return values > (0.5 if are_probabilities else 0)
        return values if are_classes else values.argmax(axis)

    def score(reference: Tensors, other: Tensors) -> measures.Fraction:
        truth = classes(reference)
        if is_binary:
            return measures.mask_iou(truth, classes(other), 0)
        kinds, counts = np.unique(truth, return_counts=True)
        return measures.mask_iou(truth, classes(other), kinds[counts.argmax()])

    def view(outputs: Tensors) -> Array:
        values = outputs[name].squeeze()
        if not are_probabilities:
            return values
        return _logits(np.stack([values, 1 - values]), 0)[0] if is_binary else _logits(values, axis)

    return [Judge(name, "segmentation", "mask IoU", score, view)]


def _other(name: str, sample: Array) -> list[Judge]:
    """One judge for each group of channels of like size, so that large ones cannot hide small ones."""
    if sample.size == 1:
        return [
            Judge(name, "other", "concordance", lambda a, b: measures.concordance(a[name], b[name]), lambda o: o[name])
        ]
    if sample.ndim < 2 or sample.dtype.kind != "f":
        return [_channel_judge(name, 0, None)]
    # A table's features are its columns. A feature map's channels come first, unless it is NHWC.
    axis = _class_axis(sample) if sample.ndim == 3 else sample.ndim - 1
    rows = np.moveaxis(np.nan_to_num(sample), axis, 0).reshape(sample.shape[axis], -1).astype(np.float64)
    sizes = np.sqrt(np.square(rows).mean(axis=1))
    order = np.argsort(-sizes, kind="stable")
    gaps = (sizes[order[:-1]] > _CHANNEL_GAP * sizes[order[1:]]) & (sizes[order[1:]] > 1e-6 * sizes.max())
    groups = np.split(order, np.flatnonzero(gaps) + 1)
    # A few quiet channels among many features are dead units, not a second kind of value.
    if len(groups) == 1 or len(groups[0]) > max(16, 0.9 * len(order)):
        return [_channel_judge(name, 0, None)]
    return [_channel_judge(name, axis, np.sort(channels)) for channels in groups]


def _channel_judge(name: str, axis: int, channels: Array | None) -> Judge:
    def view(outputs: Tensors) -> Array:
        return outputs[name] if channels is None else np.take(outputs[name], channels, axis, mode="clip")

    def score(reference: Tensors, other: Tensors) -> measures.Fraction:
        return measures.cosine(view(reference), view(other))

    return Judge(name, "other", "cosine of the worst channel group", score, view)


_BUILDERS = {
    "classification": _classification,
    "embedding": _embedding,
    "segmentation": _segmentation,
    "other": _other,
}
