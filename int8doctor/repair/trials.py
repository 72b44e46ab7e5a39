"""Scoring attempts on the samples that the search may see, and the log of doing so."""

from collections.abc import Sequence

from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.reference import spread
from int8doctor.metrics.scorer import relative_noise
from int8doctor.repair.trial import Attempt, Outcome, Trial

_MOST_BATCHES = 96


class Trials:
    def __init__(self, evaluator: Evaluator, choice: Sequence[int]) -> None:
        """Nothing here reads a batch outside `choice`."""
        self.evaluator = evaluator
        self.batches = [choice[index] for index in spread(len(choice), _MOST_BATCHES)]
        self.log: list[Outcome] = []

    def score(self, step: str, attempt: Attempt) -> Trial:
        tallies = self.evaluator.evaluate(attempt.candidate, self.batches, f"Trying {step}")
        scores = {score.key: score for score in self.evaluator.scorer.scores(tallies)}
        outcome = Outcome(
            step, scores, relative_noise(tallies), attempt.candidate.int8_share, len(attempt.float_layers)
        )
        self.log.append(outcome)
        return Trial(attempt, outcome)
