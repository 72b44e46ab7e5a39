"""What --change-weights would gain, measured cheaply enough to tell those who did not ask."""

from collections.abc import Sequence

from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.reference import spread
from int8doctor.quant.formats import INT8
from int8doctor.records.report import Gain
from int8doctor.repair.hold_out import HoldOut
from int8doctor.repair.repairing import Repair
from int8doctor.repair.rescaling import quickly_rescaled

_FITTING_BATCHES = (4, 16)
_CLEAR_GAIN = 0.8
"""The share of the loss that may be left."""


def weights_gain(repair: Repair, evaluator: Evaluator, batches: Sequence[int], held_out: HoldOut) -> Gain | None:
    """Where ranges alone were not enough. Channels are rescaled on `batches`, and scored on the held-out samples."""
    if repair.fell_short is None or repair.fell_short.candidate.plan.formats_used != (INT8,):
        return None
    plain, limit = repair.fell_short.candidate, repair.goal.tightest(repair.best.outcome)
    fitting = [batches[index] for index in spread(len(batches), evaluator.affordable(*_FITTING_BATCHES))]
    if (rescaled := quickly_rescaled(evaluator, plain, fitting)) is None:
        return None
    before, after = (
        next(score for score in held_out.scores(held_out.evaluate(candidate), repair.goal) if score.key == limit.key)
        for candidate in (plain, rescaled)
    )
    if not max(limit.loss(after), 0) < _CLEAR_GAIN * limit.loss(before):
        return None
    return Gain(
        limit.name(after), limit.value(before) or 0, limit.value(after) or 0, held_out.count, rescaled.int8_share
    )
