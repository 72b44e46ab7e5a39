"""Boxes and scores as two outputs, as SSD and many others give them."""

import re
from collections.abc import Iterator

import numpy as np

from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics.decoders.boxes import Suppression
from int8doctor.metrics.decoders.decoder import (
    CONFIDENT,
    CONFIDENT_AGAINST_BACKGROUND,
    Head,
    Observed,
    Reader,
    anchor_rows,
    sigmoid,
    softmax,
)
from int8doctor.metrics.decoders.undecoded import is_one_level_of_several
from int8doctor.metrics.measures import is_probability, sums_to_one

_SUPPRESSION = Suppression(overlap=0.45)
"""The SSD paper's."""


def recognise(observed: Observed, named: bool) -> Head | None:
    """The scores of four classes have the shape of boxes, so a reading that can be decoded comes first."""
    return min(_readings(observed, named), key=lambda head: head.to_corners is None, default=None)


def _readings(observed: Observed, named: bool) -> Iterator[Head]:
    for name, shape in sorted(observed.tables.items(), key=lambda table: _is_named_as_scores(table[0])):
        if 4 not in shape or (not named and is_one_level_of_several(observed, name)):
            continue
        boxes = anchor_rows(name, shape, max(shape))
        seen = observed.stacked(boxes)
        partner = _partner(observed, name, max(shape))
        if partner is None or sums_to_one(seen, 1):
            continue
        scores, confident = _class_scores(observed, anchor_rows(partner, observed.shapes[partner], max(shape)))
        yield Head(
            name="ssd",
            outputs=(partner, name),
            boxes_name=name,
            boxes=boxes,
            to_corners=observed.box_coding(seen),
            scores=scores,
            confident=confident,
            suppression=_SUPPRESSION,
        )


def _is_named_as_scores(output: str) -> bool:
    return re.search("logit|score|cls|class|conf", output, re.IGNORECASE) is not None


def _partner(observed: Observed, boxes: str, anchors: int) -> str | None:
    """The output that holds these anchors' scores."""
    fitting = [name for name, shape in observed.shapes.items() if name != boxes and len(shape) < 3 and anchors in shape]
    bounded = [name for name in fitting if all(is_probability(sample[name]) for sample in observed.samples)]
    named = [name for name in fitting if _is_named_as_scores(name)]
    return next(iter([*bounded, *named, *(fitting if observed.forced else ())]), None)


def _class_scores(observed: Observed, rows: Reader) -> tuple[Reader, float]:
    """Probabilities without any background class, and the score from which they are confident."""
    values = observed.stacked(rows)
    winners = np.bincount(values.argmax(axis=1), minlength=values.shape[1])
    background = int(winners.argmax())
    if is_probability(values):
        exclusive, activate = sums_to_one(values, 1), None
    else:
        dominates = winners[background] > len(values) / 2 and np.median(values[:, background]) > 0
        exclusive = bool(dominates and background in (0, len(winners) - 1) and len(winners) > 1)
        activate = softmax if exclusive else sigmoid

    def scores(outputs: Tensors) -> Array:
        columns = activate(rows(outputs)) if activate else rows(outputs)
        return np.delete(columns, background, axis=1) if exclusive else columns

    return scores, CONFIDENT_AGAINST_BACKGROUND if exclusive else CONFIDENT
