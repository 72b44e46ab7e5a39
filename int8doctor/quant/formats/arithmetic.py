"""The few operations that rounding needs, so that one formula serves both arrays and a session's graph."""

from collections.abc import Callable
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from int8doctor.errors import InputError
from int8doctor.graph.network import Array

Values = Any
"""FP32 values that take + - * /: an array, or a tensor of a graph that is being built."""

_FP32_MANTISSA = 23


class Arithmetic(Protocol):
    def abs(self, values: Values) -> Values: ...

    def maximum(self, values: Values, other: Values) -> Values: ...

    def clip(self, values: Values, low: float, high: float) -> Values: ...

    def by_blocks(self, values: Values, axis: int, block: int, work: Callable[[Values, Values], Values]) -> Values:
        """`work(blocks, their peaks)`, put back in the shape of `values`."""

    def round_to_bytes(self, values: Values, step: Array, low: int) -> Values:
        """To the 256 multiples of `step` from `low` up, with ties to even."""


class OnArrays:
    def abs(self, values: Array) -> Array:
        return np.abs(values)

    def maximum(self, values: Array, other: Array | float) -> Array:
        return np.maximum(values, np.asarray(other, np.float32))

    def clip(self, values: Array, low: float, high: float) -> Array:
        return np.clip(values, np.float32(low), np.float32(high))

    def by_blocks(self, values: Array, axis: int, block: int, work: Callable[[Array, Array], Array]) -> Array:
        moved = np.moveaxis(values, axis, -1)
        if moved.shape[-1] % block:
            raise InputError(
                f"the model quantizes an axis of {moved.shape[-1]} values in run-time blocks of {block}, "
                "which must divide it; leave that layer unquantized"
            )
        blocks = moved.reshape(-1, block)
        # numpy reduces a short last axis slowly.
        peaks = np.abs(blocks.T, order="C").max(axis=0)[:, None]
        return np.moveaxis(work(blocks, peaks).reshape(moved.shape), -1, axis)

    def round_to_bytes(self, values: Array, step: Array, low: int) -> Array:
        steps = np.asarray(values / step)
        np.rint(steps, out=steps)
        np.clip(steps, low, low + 255, out=steps)
        steps *= step
        return steps


ARRAYS = OnArrays()


def nearest_float(units: Values, element: np.dtype, on: Arithmetic = ARRAYS) -> Values:
    """The nearest value of a small float type, with ties to even, clipped at its largest.

    Adding a number whose last bit is worth one step of that type makes FP32 do the rounding.
    It equals a cast, but is several times faster and needs no such type in onnxruntime.
    """
    limits = ml_dtypes.finfo(element)
    units = on.clip(units, -float(limits.max), float(limits.max))
    shift = on.abs(units)
    shift *= np.float32(2 ** (_FP32_MANTISSA - limits.nmant))
    shift = on.maximum(shift, 1.5 * 2**_FP32_MANTISSA * float(limits.smallest_subnormal))
    shift += units
    # Subtracting the first `shift` instead would be a step off where the sum reaches the next power of two.
    units -= shift
    units += shift
    return units
