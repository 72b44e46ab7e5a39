"""Telling that outputs are a detector's, when no decoder can read them."""

from dataclasses import dataclass

import numpy as np

from int8doctor.graph.network import Array
from int8doctor.metrics.decoders.decoder import FEWEST_ANCHORS, Observed
from int8doctor.metrics.decoders.grids import STRIDES, cell_count, grid_shape, pyramid

_ANCHORS_PER_CELL = (1, 2, 3, 6, 9)
_EMPTY_PROBABILITY = 0.05
_EMPTY_LOGIT = -3.0
"""The same probability before its sigmoid."""


@dataclass(frozen=True)
class _Gridded:
    strides: tuple[int, ...]
    axis: int | None
    """Of the channels, once axes of length 1 are gone."""
    channels: int


def undecoded_outputs(observed: Observed) -> dict[str, int | None]:
    """Outputs on grids over the image, with scores that are mostly empty and enough other channels for a box.

    Each comes with the axis of its channels.
    """
    placed = _placed(observed)
    strides = {stride for found in placed.values() for stride in found.strides}
    channels = [found.channels for found in placed.values()]
    # On a single grid, only a separate map of sizes or offsets tells a detector from a mask or a heat map.
    has_boxes = len(strides) > 1 or (len(placed) > 1 and not {2, 4}.isdisjoint(channels))
    if not has_boxes or sum(found.channels * len(found.strides) for found in placed.values()) < 5 * len(strides):
        return {}
    has_scores = any(_has_empty_channel(observed.samples[0][name].squeeze(), at.axis) for name, at in placed.items())
    return {name: at.axis for name, at in placed.items()} if has_scores else {}


def is_one_level_of_several(observed: Observed, name: str) -> bool:
    """Such an output holds offsets from its grid, in a coding that its shape does not tell."""
    levels = {other: found for other, found in _placed(observed).items() if len(found.strides) == 1}
    return name in levels and sum(found.channels == levels[name].channels for found in set(levels.values())) > 1


def _placed(observed: Observed) -> dict[str, _Gridded]:
    size = observed.input_size
    return {name: found for name, shape in observed.shapes.items() if size and (found := _on_grid(shape, size))}


def _on_grid(shape: tuple[int, ...], size: tuple[int, int]) -> _Gridded | None:
    for stride in STRIDES:
        for start in range(len(shape) - 1):
            if shape[start : start + 2] == grid_shape(size, stride):
                others = [axis for axis in range(len(shape)) if axis not in (start, start + 1)]
                return _Gridded((stride,), others[-1], shape[others[-1]]) if others else _Gridded((stride,), None, 1)
    if not 0 < len(shape) < 3:
        return None
    for anchors in sorted(shape, reverse=True):
        axis = 1 - shape.index(anchors) if len(shape) == 2 else None
        for each in _ANCHORS_PER_CELL:
            single = tuple(stride for stride in STRIDES if cell_count(size, stride) * each == anchors)[:1]
            if strides := single or (pyramid(size, anchors, each) if anchors >= FEWEST_ANCHORS else ()):
                return _Gridded(strides, axis, 1 if axis is None else shape[axis])
    return None


def _has_empty_channel(values: Array, axis: int | None) -> bool:
    channels = values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    typical = np.median(channels, axis=1)
    # Rectified features are mostly exact zeros, which a sigmoid seldom gives, and they do not stop at 1.
    are_probabilities = (channels.min(axis=1) >= 0) & (channels.max(axis=1) <= 1)
    are_probabilities &= (typical > 0) | bool(values.max() <= 1)
    return bool(np.any((are_probabilities & (typical < _EMPTY_PROBABILITY)) | (typical < _EMPTY_LOGIT)))
