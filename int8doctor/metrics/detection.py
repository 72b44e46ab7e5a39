"""Finding boxes and scores among a network's outputs, and judging the two apart."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics import measures
from int8doctor.metrics.metric import Judge, is_probability, sums_to_one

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


def detection_judges(outputs: Tensors, forced: bool) -> tuple[list[Judge], set[str]]:
    """The judges, and the outputs that they cover. `forced` accepts scores that are still logits."""
    tables = {n: table for n, v in outputs.items() if v.dtype.kind == "f" and (table := v.squeeze()).ndim <= 2}
    judges: list[Judge] = []
    covered: set[str] = set()
    for name, table in tables.items():
        if name in covered or table.ndim != 2 or max(table.shape) < _FEWEST_ANCHORS:
            continue
        others = {other: values for other, values in tables.items() if other not in {name, *covered}}
        head = _separate(name, table, others) if 4 in table.shape else _combined(name, table, forced)
        if head:
            judges += _judges(head, outputs)
            covered |= {head.boxes_name, head.scores_name}
    return judges, covered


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


def _judges(head: _Head, sample: Tensors) -> list[Judge]:
    boxes = head.boxes(sample)
    are_corners = np.mean(np.all(boxes[:, 2:] >= boxes[:, :2], axis=1)) > 0.95
    are_decoded = are_corners or boxes[:, 2:].min() >= 0
    # A head that sorts its rows by score moves a box to another row whenever scores change.
    are_sorted = bool(np.all(np.diff(head.scores(sample).max(axis=1)) <= 0))

    def confident(outputs: Tensors) -> Array:
        return head.scores(outputs).max(axis=1) > head.confident

    def box_score(reference: Tensors, other: Tensors) -> measures.Fraction:
        kept = confident(reference)
        if not kept.any():
            return 0.0, 0.0
        first, second = head.boxes(reference)[kept], head.boxes(other)[slice(None) if are_sorted else kept]
        if not are_decoded:
            return measures.cosine(first, head.boxes(other)[kept])
        if not are_corners:
            first, second = measures.corners(first), measures.corners(second)
        overlaps = (
            measures.box_iou(first[:, None], second).max(axis=1) if are_sorted else measures.box_iou(first, second)
        )
        return float(overlaps.sum()), float(len(overlaps))

    def score_view(outputs: Tensors) -> Array:
        """Steepest around the cut, where noise changes what is detected."""
        scores = head.scores(outputs)
        return scores / (scores + head.confident / 2)

    def box_view(outputs: Tensors) -> Array:
        return np.sort(head.boxes(outputs), axis=0) if are_sorted else head.boxes(outputs)

    return [
        Judge(
            head.scores_name,
            "detection",
            "F1 of confident detections",
            lambda reference, other: measures.f1(confident(reference), confident(other)),
            score_view,
            counts_events=True,
        ),
        Judge(
            head.boxes_name,
            "detection",
            "IoU of confident boxes" if are_decoded else "cosine of confident box offsets",
            box_score,
            box_view,
        ),
    ]
