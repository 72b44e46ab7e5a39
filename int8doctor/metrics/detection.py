"""Finding boxes and scores among a network's outputs, and scoring the two apart."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics import measures
from int8doctor.metrics.context import TaskContext
from int8doctor.metrics.measures import is_probability, sums_to_one
from int8doctor.metrics.metric import Metric, Pair

_FEWEST_ANCHORS = 50
_CONFIDENT = 0.25
_CONFIDENT_AGAINST_BACKGROUND = 0.5

Reader = Callable[[Tensors], Array]


@dataclass(frozen=True)
class _Head:
    boxes_name: str
    scores_name: str
    boxes: Reader
    """Gives (anchors, 4)."""
    scores: Reader
    """Gives (anchors, classes)."""
    confident: float = _CONFIDENT


def detection_metrics(names: Sequence[str], context: TaskContext, forced: bool) -> tuple[list[Metric], set[str]]:
    """The metrics, and the outputs that they cover. `forced` accepts scores that are still logits."""
    outputs = {name: context.outputs[0][name] for name in names}
    tables = {n: table for n, v in outputs.items() if v.dtype.kind == "f" and (table := v.squeeze()).ndim <= 2}
    metrics: list[Metric] = []
    covered: set[str] = set()
    for name, table in tables.items():
        if name in covered or table.ndim != 2 or max(table.shape) < _FEWEST_ANCHORS:
            continue
        others = {other: values for other, values in tables.items() if other not in {name, *covered}}
        head = _separate(name, table, others) if 4 in table.shape else _combined(name, table, forced)
        if head:
            metrics += [ConfidentF1(head), ConfidentBoxes(head, outputs)]
            covered |= {head.boxes_name, head.scores_name}
    return metrics, covered


def _rows(name: str, sample: Array, anchors: int) -> Reader:
    """Reads an output with one anchor to a row."""
    flip = sample.shape[0] != anchors
    return lambda outputs: np.atleast_2d(outputs[name].squeeze() if flip else outputs[name].squeeze().T).T


def _sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-logits))


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _combined(name: str, table: Array, forced: bool) -> _Head | None:
    """Four box columns, then scores, then perhaps mask or keypoint columns."""
    for anchors in sorted(set(table.shape), reverse=True):
        rows = _rows(name, table, anchors)
        values = rows({name: table})
        if anchors < _FEWEST_ANCHORS or values.shape[1] < 5:
            continue
        bounded = (values[:, 4:].min(axis=0) >= 0) & (values[:, 4:].max(axis=0) <= 1 + 1e-4)
        count = len(bounded) if bounded.all() else int(bounded.argmin())
        # Box sizes are positive, and boxes are not just four more scores.
        like_boxes = values[:, 2:4].min() >= 0 and values[:, :4].mean() > 2 * values[:, 4].mean()
        if count and (forced or (like_boxes and not sums_to_one(values, 1))):
            return _scored_columns(name, rows, values, count)
    if not forced or min(table.shape) < 5:
        return None
    rows = _rows(name, table, max(table.shape))
    return _Head(name, name, lambda o: rows(o)[:, :4], lambda o: _sigmoid(rows(o)[:, 4:]))


def _scored_columns(name: str, rows: Reader, values: Array, count: int) -> _Head:
    # Where the first score is objectness, the class scores stay high on empty anchors.
    objectness = count > 1 and np.median(values[:, 5 : 4 + count].max(axis=1)) > 0.1 > np.median(values[:, 4])

    def scores(outputs: Tensors) -> Array:
        columns = rows(outputs)[:, 4 : 4 + count]
        return columns[:, :1] * columns[:, 1:] if objectness else columns

    return _Head(name, name, lambda outputs: rows(outputs)[:, :4], scores)


def _separate(name: str, table: Array, others: Tensors) -> _Head | None:
    anchors = max(table.shape)
    fitting = {other: values for other, values in others.items() if anchors in values.shape}
    named = (other for other in fitting if re.search("logit|score|cls|class|conf", other, re.IGNORECASE))
    partner = next((other for other in fitting if is_probability(fitting[other])), next(named, None))
    if partner is None or (is_probability(table) and sums_to_one(table, table.shape.index(4))):
        return None
    rows = _rows(partner, fitting[partner], anchors)
    values = rows(fitting)
    winners = np.bincount(values.argmax(axis=1), minlength=values.shape[1])
    background = int(winners.argmax())
    if is_probability(values):
        exclusive, to_scores = sums_to_one(values, 1), None
    else:
        dominates = winners[background] > anchors / 2 and np.median(values[:, background]) > 0
        exclusive = bool(dominates and background in (0, len(winners) - 1) and len(winners) > 1)
        to_scores = _softmax if exclusive else _sigmoid

    def scores(outputs: Tensors) -> Array:
        columns = to_scores(rows(outputs)) if to_scores else rows(outputs)
        return np.delete(columns, background, axis=1) if exclusive else columns

    confident = _CONFIDENT_AGAINST_BACKGROUND if exclusive else _CONFIDENT
    return _Head(name, partner, _rows(name, table, anchors), scores, confident)


def _confident(head: _Head, outputs: Tensors) -> Array:
    return head.scores(outputs).max(axis=1) > head.confident


class ConfidentF1(Metric):
    task = "detection"
    name = "F1 of confident detections"
    threshold = 0.85
    counts_events = True

    def __init__(self, head: _Head) -> None:
        super().__init__(head.scores_name)
        self._head = head

    def measure(self, pair: Pair) -> measures.Fraction:
        return measures.f1(_confident(self._head, pair.reference), _confident(self._head, pair.quantized))

    def view(self, outputs: Tensors, inputs: Tensors) -> Array:
        """Steepest around the cut, where noise changes what is detected."""
        scores = self._head.scores(outputs)
        return scores / (scores + self._head.confident / 2)


class ConfidentBoxes(Metric):
    task = "detection"
    threshold = 0.85

    def __init__(self, head: _Head, sample: Tensors) -> None:
        super().__init__(head.boxes_name)
        self._head, boxes = head, head.boxes(sample)
        self._are_corners = np.mean(np.all(boxes[:, 2:] >= boxes[:, :2], axis=1)) > 0.95
        self._are_decoded = self._are_corners or boxes[:, 2:].min() >= 0
        # A head that sorts its rows by score moves a box to another row whenever scores change.
        self._are_sorted = bool(np.all(np.diff(head.scores(sample).max(axis=1)) <= 0))
        self.name = "IoU of confident boxes" if self._are_decoded else "cosine of confident box offsets"

    def measure(self, pair: Pair) -> measures.Fraction:
        kept = _confident(self._head, pair.reference)
        if not kept.any():
            return 0.0, 0.0
        first, second = self._head.boxes(pair.reference)[kept], self._head.boxes(pair.quantized)
        if not self._are_decoded:
            return measures.cosine(first, second[kept])
        if not self._are_corners:
            first, second = measures.corners(first), measures.corners(second)
        if self._are_sorted:
            overlaps = measures.box_iou(first[:, None], second).max(axis=1)
        else:
            overlaps = measures.box_iou(first, second[kept])
        return float(overlaps.sum()), float(len(overlaps))

    def view(self, outputs: Tensors, inputs: Tensors) -> Array:
        boxes = self._head.boxes(outputs)
        return np.sort(boxes, axis=0) if self._are_sorted else boxes
