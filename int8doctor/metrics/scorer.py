"""Scoring a network's outputs over many samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec import structs

from int8doctor.data.samples import Batch
from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics import measures
from int8doctor.metrics.metric import THRESHOLDS, Judge
from int8doctor.metrics.noise import energy, noise, relative, sqnr_db
from int8doctor.records.comparison import OutputScore

_NUMERATOR, _DENOMINATOR, _SIGNAL, _NOISE, _FP32_RIGHT, _INT8_RIGHT = range(6)

Tally = Array
"""Samples by judges by the six figures above. Tallies of batches are concatenated."""


def batch_size(batch: Batch) -> int:
    """How many samples the batch holds with its padding."""
    first = next(iter(batch.feed.values()))
    return first.shape[0] if first.ndim and first.shape[0] >= batch.size else 1


def per_sample(tensors: Tensors, batch: Batch) -> list[Tensors]:
    """Each real sample's part of the tensors. One that has no batch axis goes whole to every sample."""
    size = (batch_size(batch),)
    if batch.size == 1 and any(values.shape[:1] != size for values in batch.feed.values()):
        size = (1,)
    return [
        {name: values[index] if values.shape[:1] == size else values for name, values in tensors.items()}
        for index in range(batch.size)
    ]


@dataclass(frozen=True, eq=False)
class Scorer:
    judges: Sequence[Judge]
    labels: Array | None
    min_score: float | None
    judged: bool
    """False on synthetic samples, whose task scores say nothing about real ones."""

    def tally(self, batch: Batch, reference: Tensors, other: Tensors) -> Tally:
        tally = np.full((batch.size, len(self.judges), 6), np.nan)
        for index, pair in enumerate(zip(per_sample(reference, batch), per_sample(other, batch), strict=True)):
            for judge, row in zip(self.judges, tally[index], strict=True):
                view = judge.view(pair[0])
                if pair[0][judge.output].shape != pair[1][judge.output].shape:
                    row[:4] = 0, 1, energy(view), energy(view)
                    continue
                row[:4] = *judge.score(*pair), energy(view), noise(view, judge.view(pair[1]))
                if self.labels is not None and judge.label and judge.label(pair[0]).size == 1:
                    row[4:] = [judge.label(outputs).item() == self.labels[batch.start + index] for outputs in pair]
        return tally

    def scores(self, tallies: Iterable[Tally]) -> tuple[OutputScore, ...]:
        """One score for each output and metric: the worst, where channel groups give several."""
        tally = np.concatenate(list(tallies))
        worst: dict[tuple[str, str], OutputScore] = {}
        for index, judge in enumerate(self.judges):
            score = self._score(judge, tally[:, index])
            rival = worst.setdefault((judge.output, judge.metric), score)
            if (score.value or 0) < (rival.value or 0):
                worst[judge.output, judge.metric] = score
        return tuple(worst.values())

    def _score(self, judge: Judge, rows: Array) -> OutputScore:
        totals = rows.sum(axis=0)
        threshold = THRESHOLDS[judge.task] if self.min_score is None else self.min_score
        value, bounds = None, None
        status: Literal["pass", "doubtful", "fail", "not-judged"] = "not-judged"
        if totals[_DENOMINATOR]:
            value = round(float(totals[_NUMERATOR] / totals[_DENOMINATOR]), 6)
            low, high = measures.interval(rows[:, _NUMERATOR], rows[:, _DENOMINATOR], judge.counts_events)
            bounds = round(low, 6), round(high, 6)
            if self.judged and value >= threshold:
                status = "pass"
            elif self.judged:
                status = "fail" if high < threshold or self.min_score is not None else "doubtful"
        accuracies = [None if np.isnan(total) else round(total / len(rows), 6) for total in totals[4:].tolist()]
        return OutputScore(
            name=judge.output,
            task=judge.task,
            metric=judge.metric,
            value=value,
            threshold=threshold,
            interval=bounds,
            status=status,
            sqnr_db=sqnr_db(float(totals[_SIGNAL]), float(totals[_NOISE])),
            fp32_accuracy=accuracies[0],
            int8_accuracy=accuracies[1],
        )


def relative_noise(tallies: Iterable[Tally]) -> Array:
    """Noise over signal, for each judge."""
    totals = np.concatenate(list(tallies)).sum(axis=0)
    return relative(totals[:, _NOISE], totals[:, _SIGNAL])


def worst_score(scores: Iterable[OutputScore]) -> OutputScore | None:
    """The one with the least room above its threshold."""
    scored = (score for score in scores if score.value is not None)
    return min(scored, key=lambda score: (score.value or 0) - score.threshold, default=None)


def against_goal(score: OutputScore, goal: float) -> OutputScore:
    """For a few held-out samples, which fail a goal only when their whole interval does."""
    if score.value is None or score.interval is None:
        return score
    status = "pass" if score.value >= goal else "doubtful" if score.interval[1] >= goal else "fail"
    return structs.replace(score, threshold=goal, status=status)
