"""Scoring a network's outputs over many samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from int8doctor.config import EVERY_OUTPUT
from int8doctor.data.samples import Batch
from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics.metric import Metric, Pair, Reading
from int8doctor.metrics.noise import relative
from int8doctor.records.comparison import OutputScore

Tally = list[tuple[Reading, ...]]
"""For each sample of a batch, each metric's reading."""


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


def pairs(batch: Batch, reference: Tensors, quantized: Tensors) -> Iterator[Pair]:
    parts = (per_sample(tensors, batch) for tensors in (batch.feed, reference, quantized))
    return map(Pair, batch.identities, *parts)


@dataclass(frozen=True, eq=False)
class Scorer:
    metrics: Sequence[Metric]
    min_scores: Mapping[str, float]
    judged: bool
    """False on synthetic samples, whose task scores say nothing about real ones."""

    def tally(self, batch: Batch, reference: Tensors, quantized: Tensors) -> Tally:
        return [tuple(metric.update(pair) for metric in self.metrics) for pair in pairs(batch, reference, quantized)]

    def energies(self, batch: Batch, reference: Tensors, quantized: Tensors) -> Array:
        """For each metric, the batch's signal and noise. This costs far less than a tally can."""
        return np.sum([[m.energies(pair) for m in self.metrics] for pair in pairs(batch, reference, quantized)], axis=0)

    def readings(self, tallies: Iterable[Tally]) -> dict[Metric, tuple[Reading, ...]]:
        rows = (row for tally in tallies for row in tally)
        return dict(zip(self.metrics, zip(*rows, strict=True), strict=True))

    def scores(self, tallies: Iterable[Tally]) -> tuple[OutputScore, ...]:
        """One score for each output and metric: the worst, where channel groups give several."""
        worst: dict[tuple[str, str], OutputScore] = {}
        for metric, readings in self.readings(tallies).items():
            score = self._with_status(metric.compute(readings))
            if (score.value or 0) < (worst.setdefault(score.key, score).value or 0):
                worst[score.key] = score
        return tuple(worst.values())

    def min_score(self, output: str) -> float | None:
        return self.min_scores.get(output, self.min_scores.get(EVERY_OUTPUT))

    def _with_status(self, score: OutputScore) -> OutputScore:
        limit = self.min_score(score.name)
        score = score if limit is None else structs.replace(score, threshold=limit)
        if not self.judged or score.value is None or score.interval is None:
            return score
        if score.value >= score.threshold:
            return structs.replace(score, status="pass")
        is_sure = score.interval[1] < score.threshold and not score.guessed
        return structs.replace(score, status="fail" if is_sure or limit is not None else "doubtful")


def relative_noise(tallies: Iterable[Tally]) -> Array:
    """Noise over signal, for each metric."""
    totals = np.sum([[(r.noise, r.signal) for r in row] for tally in tallies for row in tally], axis=0)
    return relative(totals[:, 0], totals[:, 1])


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
