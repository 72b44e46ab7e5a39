"""Outputs that are compared by their direction."""

from int8doctor.metrics.context import TaskContext
from int8doctor.metrics.measures import Fraction, cosine
from int8doctor.metrics.metric import Metric, Pair


class MeanCosine(Metric):
    task = "embedding"
    name = "mean cosine"
    threshold = 0.95

    def measure(self, pair: Pair) -> Fraction:
        return cosine(pair.reference[self.output], pair.quantized[self.output])


def embedding_metrics(output: str, context: TaskContext) -> list[Metric]:
    return [MeanCosine(output)]
