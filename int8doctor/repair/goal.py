"""What `fix` must reach, and whether a trial reaches it by more than luck."""

from collections.abc import Iterable, Sequence

import numpy as np

from int8doctor.errors import InputError
from int8doctor.graph.network import Array
from int8doctor.metrics.scorer import Scorer
from int8doctor.repair.trial import Key, Outcome

_DEFAULT_LEAST_SHARE = 0.5
_LEAST_SLACK = 0.02
_RESERVE = 0.05
"""The share of the allowed loss that is kept back for samples that the search has not seen."""
_ALIKE = 4.0
"""Trials whose noise is within this factor of each other lose score at the same rate."""


class Goal:
    def __init__(self, scorer: Scorer, starts: Iterable[Outcome], least_share: float | None) -> None:
        """By default, a little under the best of the starts, and never under the task's threshold."""
        self.is_explicit = bool(scorer.min_scores)
        self.least_share = _DEFAULT_LEAST_SHARE if least_share is None else least_share
        self._metrics = scorer.metrics
        self.scores: dict[Key, float] = {}
        for score in (score for trial in starts for score in trial.scores.values()):
            if score.value is not None and score.interval:
                slack = max(_LEAST_SLACK, (score.value - score.interval[0]) / 2)
                near_best = 0 if self.is_explicit else round(score.value - slack, 3)
                self.scores[score.key] = max(self.scores.get(score.key, 0), score.threshold, near_best)
        if not self.scores:
            raise InputError("the FP32 model finds nothing in these samples; give samples like those of deployment")

    def _loss(self, trial: Outcome, key: Key) -> float:
        value = trial.scores[key].value
        return 0.0 if value is None else 1 - value

    def weakest(self, trial: Outcome) -> Key:
        return max(self.scores, key=lambda key: self._loss(trial, key) + self.scores[key])

    def is_met(self, trial: Outcome) -> bool:
        return all(self._loss(trial, key) <= 1 - goal + 1e-9 for key, goal in self.scores.items())

    def overshoot(self, trial: Outcome, others: Sequence[Outcome]) -> float:
        """How many times its allowance the trial's noise is. At most 1 meets the goal with a reserve.

        A score on few samples jitters, and a search that trusted it would keep its luckiest trial.
        Noise is steady, so the loss is also predicted from noise, at the rate of all trials like this one.
        """
        worst = 0.0
        for key, goal in self.scores.items():
            noise, power = self._noise(trial, key), self._power(key)
            alike = [other for other in others if 1 / _ALIKE < self._noise(other, key) / noise < _ALIKE]
            rate = sum(self._loss(other, key) for other in alike) / sum(self._noise(o, key) ** power for o in alike)
            loss = max(rate * noise**power / (1 - _RESERVE), self._loss(trial, key))
            worst = max(worst, (loss / (1 - goal + 1e-9)) ** (1 / power))
        return worst

    def _of(self, key: Key) -> list[int]:
        return [index for index, metric in enumerate(self._metrics) if metric.key == key]

    def _noise(self, trial: Outcome, key: Key) -> float:
        return float(trial.noise[self._of(key)].max())

    def _power(self, key: Key) -> float:
        """A cosine falls with the noise's energy; decisions flip, and overlaps shrink, with its amplitude."""
        return 0.5 if "IoU" in key[1] or self._metrics[self._of(key)[0]].counts_events else 1.0

    def metric_weights(self, trial: Outcome) -> Array:
        """Weights that put the metrics' noises on one scale, by how much of its allowance each one uses."""
        weights = np.zeros(len(self._metrics))
        for key, goal in self.scores.items():
            used = (self._loss(trial, key) + 0.001) / (1.001 - goal)
            weights[self._of(key)] = used ** (1 / self._power(key)) / self._noise(trial, key)
        return weights
