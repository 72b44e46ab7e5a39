"""The grids that detectors lay over their input."""

import numpy as np

from int8doctor.graph.network import Array

STRIDES = (4, 8, 16, 32, 64, 128)
_PYRAMIDS = [STRIDES[first:end] for first in range(len(STRIDES)) for end in range(first + 2, len(STRIDES) + 1)]


def grid_shape(input_size: tuple[int, int], stride: int) -> tuple[int, int]:
    """Rows and columns."""
    return -(-input_size[1] // stride), -(-input_size[0] // stride)


def cell_count(input_size: tuple[int, int], *strides: int) -> int:
    return sum(rows * columns for rows, columns in (grid_shape(input_size, stride) for stride in strides))


def pyramid(input_size: tuple[int, int] | None, anchors: int, per_cell: int = 1) -> tuple[int, ...]:
    """The strides, two or more, whose grids hold this many anchors in all. Empty if there are none."""
    fitting = (
        strides for strides in _PYRAMIDS if input_size and cell_count(input_size, *strides) * per_cell == anchors
    )
    return next(fitting, ())


def cells(input_size: tuple[int, int], stride: int) -> Array:
    """The x, y and stride of each cell, row by row."""
    y, x = np.indices(grid_shape(input_size, stride), np.float32).reshape(2, -1)
    return np.column_stack([x, y, np.full_like(x, stride)])
