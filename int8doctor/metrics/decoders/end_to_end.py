"""Heads that give final detections, as YOLOv10's and YOLO26's do: rows of corners, score and class.

The three may also be separate outputs, or the class alone may be.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from int8doctor.graph.network import Array
from int8doctor.metrics.decoders.boxes import Suppression, area
from int8doctor.metrics.decoders.decoder import Head, Observed, Reader, are_corners
from int8doctor.metrics.measures import is_probability

_Parts = tuple[tuple[str, int], tuple[str, int], tuple[str, int]]
"""The output and first column of the boxes, the score and the class."""
_WIDEST = 64
"""Room for mask coefficients or keypoints after the six columns."""
_FEWEST_ROWS = 8
"""In all samples together. Fewer could pass every test by chance."""


def recognise(observed: Observed, named: bool) -> Head | None:
    return next(filter(None, (_head(observed, parts, named) for parts in _layouts(observed))), None)


def _head(observed: Observed, parts: _Parts, named: bool) -> Head | None:
    boxes, scores, classes = (_columns(observed, *part, width) for part, width in zip(parts, (4, 1, 1), strict=True))
    if any(not len(boxes(one)) == len(scores(one)) == len(classes(one)) for one in observed.samples):
        return None
    seen = observed.stacked(boxes)
    if not _are_detections(seen, observed.stacked(scores), observed.stacked(classes), named):
        return None
    scale = observed.pixels_per_unit(seen)
    return Head(
        name="end-to-end",
        outputs=tuple(dict.fromkeys(name for name, _ in (parts[1], parts[0], parts[2]))),
        boxes_name=parts[0][0],
        boxes=boxes,
        to_corners=lambda values: values * scale,
        scores=scores,
        classes=lambda outputs: classes(outputs)[:, 0],
        suppression=Suppression(overlap=None),
    )


def _width(observed: Observed, name: str) -> int:
    """How many columns an output has: 1 for a vector, and 0 if it is no table."""
    shapes = {sample[name].shape for sample in observed.samples}
    shape = max(shapes)
    if sum(size > 1 for size in shape) > 2 or not shape:
        return 0
    is_vector = len(shape) == 1 or (len(shape) == 2 and shape[0] == 1 and shape[1] > 7)
    return 1 if is_vector else shape[-1] * (len({other[-1] for other in shapes}) == 1)


def _layouts(observed: Observed) -> Iterator[_Parts]:
    widths = {name: _width(observed, name) for name in observed.samples[0]}
    vectors = [name for name, width in widths.items() if width == 1]
    for name, width in widths.items():
        if 6 <= width <= _WIDEST:
            yield (name, 0), (name, 4), (name, 5)
        if width == 5:
            yield from (((name, 0), (name, 4), (classes, 0)) for classes in vectors)
        if width == 4:
            yield from (((name, 0), (a, 0), (b, 0)) for a, b in product(vectors, vectors) if a != b)


def _columns(observed: Observed, name: str, first: int, count: int) -> Reader:
    width = _width(observed, name)
    return lambda outputs: outputs[name].reshape(-1, width)[:, first : first + count]


def _are_detections(boxes: Array, scores: Array, classes: Array, named: bool) -> bool:
    if not len(boxes) or not (is_probability(scores) and _are_whole(classes) and classes.min() >= -1):
        return False
    filled = boxes[boxes.any(axis=1)]  # unused rows are zeros
    enough = len(filled) >= _FEWEST_ROWS and not _are_whole(scores)
    return named or (enough and are_corners(filled) and bool(area(filled).any()))


def _are_whole(values: Array) -> bool:
    return bool(np.all(values == np.rint(values)))
