"""What the integer formats share: even steps, and zero points where a model has them."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from onnx import helper

from int8doctor.graph.network import Array, Node
from int8doctor.quant.formats.arithmetic import ARRAYS, Arithmetic, Values
from int8doctor.quant.formats.format import Format
from int8doctor.quant.formats.pair import QdqPair
from int8doctor.quant.formats.scaling import Scaling

_MOST_HEADROOM = 3.0
"""A little under what `inspect` calls too wide."""


class IntegerFormat(Format):
    is_integer = True

    @property
    def bits(self) -> int:
        return int(ml_dtypes.iinfo(self.dtype).bits)

    @property
    def largest(self) -> float:
        return float(ml_dtypes.iinfo(self.dtype).max)

    @property
    def finest(self) -> float:
        return 1.0

    @property
    def significant_bits(self) -> int:
        return self.bits - 1

    @property
    def most_headroom(self) -> float:
        return _MOST_HEADROOM

    def snap(self, units: Values, on: Arithmetic = ARRAYS) -> Values:
        codes = np.asarray(np.rint(units))
        return np.clip(codes, -self.largest - 1, self.largest, out=codes)

    def encode(self, weights: Array, scaling: Scaling) -> Array:
        if scaling.zero is None:
            return super().encode(weights, scaling)
        limits = ml_dtypes.iinfo(scaling.zero.dtype)
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(np.rint(weights / scaling.steps(weights.shape)))
        # FP32 cannot hold the limits of INT32.
        wide = np.float64 if limits.bits > 16 else np.float32
        codes = steps.astype(wide, copy=False) + scaling.spread(scaling.zero.astype(wide), weights.shape)
        return np.asarray(np.clip(codes, int(limits.min), int(limits.max))).astype(scaling.zero.dtype)

    def _read_scaling(self, pair: QdqPair, node: Node) -> Scaling | None:
        scaling, element = pair.scaling(node), pair.element
        if scaling is None or element is None:
            return None
        zero = np.zeros((), helper.tensor_dtype_to_np_dtype(element)) if scaling.zero is None else scaling.zero
        is_symmetric = element == self.element and not zero.astype(np.float32).any()
        return replace(scaling, zero=None if is_symmetric else zero)
