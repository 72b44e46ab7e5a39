"""Reading one table with four box columns, then scores, then perhaps mask or keypoint columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics.decoders.decoder import FEWEST_ANCHORS, Head, Observed, Reader, anchor_rows, sigmoid
from int8doctor.metrics.decoders.grids import pyramid
from int8doctor.metrics.decoders.undecoded import is_one_level_of_several
from int8doctor.metrics.measures import sums_to_one


@dataclass(frozen=True, eq=False)
class Columns:
    output: str
    anchors: int
    rows: Reader
    boxes: Array
    """Of all observed samples, like `scores`."""
    scores: Array
    are_logits: bool = False

    @property
    def look_like_boxes(self) -> bool:
        """Sizes are positive, boxes are not just four more scores, and most anchors hold no object."""
        emptiness = min(float(np.median(self.scores[:, 0])), float(np.median(self.scores.max(axis=1))))
        return bool(self.boxes[:, 2:].min() >= 0 and self.boxes[:, :2].mean() > 0.25 > emptiness)

    def has_objectness(self, input_size: tuple[int, int] | None) -> bool:
        if self.scores.shape[1] < 2:
            return False
        first, best = self.scores[:, 0], self.scores[:, 1:].max(axis=1)
        # Beside objectness, class scores stay high on empty anchors, and an object always has a class.
        high_when_empty = np.median(best) > 0.1 > np.median(first)
        high_together = (first > 0.5).any() and np.median(best[first > 0.5]) > 0.5
        return bool(high_when_empty or high_together or first.min() == 1 or pyramid(input_size, self.anchors, 3))

    def head(self, name: str, to_corners: Callable[[Array], Array] | None, objectness: bool) -> Head:
        rows, end, are_logits = self.rows, 4 + self.scores.shape[1], self.are_logits

        def scores(outputs: Tensors) -> Array:
            columns = sigmoid(rows(outputs)[:, 4:end]) if are_logits else rows(outputs)[:, 4:end]
            return columns[:, :1] * columns[:, 1:] if objectness and end > 5 else columns

        return Head(
            name=name,
            outputs=(self.output,),
            boxes_name=self.output,
            boxes=lambda outputs: rows(outputs)[:, :4],
            to_corners=to_corners,
            scores=scores,
        )


def column_tables(observed: Observed) -> Iterator[Columns]:
    for name, shape in observed.tables.items():
        if min(shape) < 5 or is_one_level_of_several(observed, name):
            continue
        if found := _with_scores(observed, name, shape):
            yield found


def _with_scores(observed: Observed, name: str, shape: tuple[int, ...]) -> Columns | None:
    for anchors in sorted({size for size in shape if size >= FEWEST_ANCHORS}, reverse=True):
        rows = anchor_rows(name, shape, anchors)
        values = observed.stacked(rows)
        bounded = (values[:, 4:].min(axis=0) >= 0) & (values[:, 4:].max(axis=0) <= 1 + 1e-4)
        count = len(bounded) if bounded.all() else int(bounded.argmin())
        if count and (observed.forced or not sums_to_one(values, 1)):
            return Columns(name, anchors, rows, values[:, :4], values[:, 4 : 4 + count])
    if not observed.forced:
        return None
    rows = anchor_rows(name, shape, max(shape))
    values = observed.stacked(rows)
    return Columns(name, max(shape), rows, values[:, :4], sigmoid(values[:, 4:]), are_logits=True)
