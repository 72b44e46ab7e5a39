"""A decoder that the user wrote."""

import numpy as np

from int8doctor.errors import InputError
from int8doctor.graph.network import Tensors
from int8doctor.metrics.decoders.boxes import SCORE, Detections, best_first
from int8doctor.metrics.decoders.decoder import CONFIDENT
from int8doctor.metrics.user_function import UserFunction


class OwnDecoder:
    confident = CONFIDENT

    def __init__(self, function: UserFunction, outputs: tuple[str, ...]) -> None:
        self._function, self.name, self.outputs = function, function.reference, outputs

    def detect(self, outputs: Tensors, min_score: float) -> Detections:
        returned = self._function(outputs)
        wanted = "rows of x1, y1, x2, y2, score and class"
        try:
            rows = np.asarray(returned, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(
                self._function.complaint(f"a {type(returned).__name__} that is no table", wanted)
            ) from error
        if not rows.size:
            return np.zeros((0, 6), np.float32)
        if rows.shape[-1:] != (6,) or rows.ndim < 2:
            found = "None" if returned is None else f"the shape {list(rows.shape)}"
            raise InputError(self._function.complaint(found, wanted))
        rows = rows.reshape(-1, 6)
        return best_first(rows[rows[:, SCORE] > min_score])
