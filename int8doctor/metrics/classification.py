"""Outputs that choose a class."""

from collections.abc import Sequence

import numpy as np
from msgspec import structs

from int8doctor.graph.network import Array, Tensors
from int8doctor.metrics.context import TaskContext
from int8doctor.metrics.measures import Fraction, agreement, centred_logs, is_probability, sums_to_one
from int8doctor.metrics.metric import Metric, Pair, Reading
from int8doctor.records.comparison import OutputScore


class TopOneAgreement(Metric):
    task = "classification"
    name = "top-1 agreement"
    threshold = 0.90
    counts_events = True

    def __init__(self, output: str, context: TaskContext) -> None:
        super().__init__(output)
        sample = context.values(output)[0]
        self._labels = context.samples.labels
        self._are_classes, self._is_single = sample.dtype.kind != "f", sample.size == 1
        self._are_probabilities = not self._are_classes and not self._is_single and sums_to_one(sample.squeeze(), -1)
        self._cut = 0.5 if is_probability(sample) else 0.0

    def classes(self, outputs: Tensors) -> Array:
        values = outputs[self.output].squeeze()
        if self._are_classes:
            return values
        return values > self._cut if self._is_single else np.where(np.isnan(values).any(-1), -1, values.argmax(-1))

    def measure(self, pair: Pair) -> Fraction:
        return agreement(self.classes(pair.reference), self.classes(pair.quantized))

    def view(self, outputs: Tensors, inputs: Tensors) -> Array:
        values = outputs[self.output]
        return centred_logs(values.squeeze(), -1) if self._are_probabilities else values

    def detail(self, pair: Pair) -> tuple[int, int] | None:
        """The FP32 and the quantized class, where a sample has just one."""
        first, second = self.classes(pair.reference), self.classes(pair.quantized)
        return (int(first.item()), int(second.item())) if first.size == 1 else None

    def compute(self, readings: Sequence[Reading]) -> OutputScore:
        score = super().compute(readings)
        if self._labels is None or any(reading.detail is None for reading in readings):
            return score
        truth = self._labels[[reading.index for reading in readings]]
        fp32, quantized = (np.array([reading.detail for reading in readings]) == truth[:, None]).mean(axis=0).tolist()
        return structs.replace(score, fp32_accuracy=round(fp32, 6), int8_accuracy=round(quantized, 6))


def classification_metrics(output: str, context: TaskContext) -> list[Metric]:
    return [TopOneAgreement(output, context)]
