"""Samples that the search never sees, and so can say whether its result holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.metrics.scorer import against_goal
from int8doctor.quant.candidate import Candidate
from int8doctor.records.comparison import OutputScore
from int8doctor.repair.goal import Goal

_EVERY = 4


@dataclass(frozen=True)
class HoldOut:
    evaluator: Evaluator
    batches: Sequence[int]

    @property
    def count(self) -> int:
        return self.evaluator.reference.count(self.batches)

    def scores(self, candidate: Candidate, goal: Goal) -> tuple[OutputScore, ...]:
        tallies = self.evaluator.evaluate(candidate, self.batches, "Checking on held-out samples")
        scores = self.evaluator.scorer.scores(tallies)
        return tuple(against_goal(score, goal.scores.get(score.key, score.threshold)) for score in scores)


def hold_out(evaluator: Evaluator) -> tuple[list[int], HoldOut]:
    """The batches to choose on, and the others."""
    total = len(evaluator.samples)
    held = range(min(_EVERY, total) - 1, total, _EVERY)
    return [index for index in range(total) if index not in held], HoldOut(evaluator, held)
