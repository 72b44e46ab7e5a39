"""Ranking layers by the harm that their own error does, and naming the suspects."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from int8doctor.diagnose.distributions import measure_distributions
from int8doctor.diagnose.probes import (
    Errors,
    is_quantized,
    layers_of,
    measure_errors,
    own_part,
    total_errors,
    with_views_merged,
)
from int8doctor.diagnose.screening import Screening, Stretch
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.reference import spread
from int8doctor.graph.fusion import FusedLayer
from int8doctor.graph.network import Array
from int8doctor.metrics.noise import decibels, sqnr_db
from int8doctor.quant.formats import INT8
from int8doctor.quant.plan import Plan, Quantizer
from int8doctor.records.comparison import Cause, Histogram, Layer, Outliers, SampleSet, Suspect, TensorRange
from int8doctor.records.scales import reported, usable
from int8doctor.wording import counted, number, percent

_COMPARED_BATCHES = (4, 32)
_PROBE_BATCHES = 8
_SCREENING_BATCHES = 2
_MOST_CONTENDERS = 8
_STRETCHES = {True: 12, False: 4}
"""To begin with, by whether suspects must be found among them."""
_LOPSIDED = 0.03
"""Weights with under this share of a layer's own error are not what makes it a suspect."""
_MOST_MEASURED = 150
_PASSES_AFFORDED = 4
"""Every layer's impact is measured where that takes under about half a second. Larger models are screened."""
_MATERIAL = 0.5
"""A faulty range does harm once its noise is this share of all sound layers' noise together."""
_NEGLIGIBLE = 1e-7
_SUSPECT_SHARE = 0.08

RangeFault = Callable[[TensorRange, SampleSet], Cause | None]
"""Tells a faulty range from the ordinary noise of quantization. The rules supply it."""


@dataclass(frozen=True)
class Layerwise:
    layers: tuple[Layer, ...]
    ranges: tuple[TensorRange, ...]
    suspects: tuple[Suspect, ...]
    first_divergent: Suspect | None
    notes: tuple[str, ...]


def compare_layers(
    evaluator: Evaluator, peaks: Mapping[str, float], samples: SampleSet, range_fault: RangeFault, loses_accuracy: bool
) -> Layerwise:
    study = _Study(evaluator, peaks, samples, range_fault, loses_accuracy)
    blamed = study.blame(loses_accuracy)
    suspects = study.suspects(blamed)
    earliest = min(blamed, key=study.layers.index, default=None)
    # Weights meet their input's outliers, so that input speaks for them.
    shown = (
        s.tensor or next(iter(layer.inputs), "") for s, layer in zip(suspects, blamed[:_MOST_CONTENDERS], strict=False)
    )
    tensors = [name for name in dict.fromkeys(shown) if name in study.faults]
    distributions = measure_distributions(evaluator, tensors, peaks, study.probes[::2])
    return Layerwise(
        layers=tuple(map(study.row, study.layers)),
        ranges=tuple(study.tensor_range(name, *distributions.get(name, ())) for name in study.faults),
        suspects=suspects,
        first_divergent=suspects[blamed.index(earliest)] if earliest else None,
        notes=study.notes(),
    )


class _Study:
    """Local errors of all layers, and their impacts: first on a few samples, then on more for contenders."""

    def __init__(
        self,
        evaluator: Evaluator,
        peaks: Mapping[str, float],
        samples: SampleSet,
        range_fault: RangeFault,
        loses_accuracy: bool,
    ) -> None:
        self.evaluator, self.peaks, self.candidate = evaluator, peaks, evaluator.reference.model.candidate
        self.plan = plan = self.candidate.plan
        self.layers = with_views_merged(layers_of(evaluator.reference.layout, plan))
        self.own = {layer: own_part(plan, layer) for layer in self.layers}
        self.probes = spread(len(evaluator.samples), _PROBE_BATCHES)
        self.compared = spread(len(evaluator.samples), evaluator.affordable(*_COMPARED_BATCHES, passes=4))
        self.errors = measure_errors(evaluator, self.candidate, self.compared)
        self.faults: dict[str, Cause | None] = {}
        for rounding in (rounding for layer in self.layers for rounding in self.own[layer].roundings):
            name, quantizer = rounding.tensor, rounding.quantizer
            entry = structs.replace(self.tensor_range(name), range=reported(quantizer.range))
            fault = range_fault(entry, samples) if usable(quantizer.scale) else "invalid-scale"
            self.faults[name] = self.faults.get(name) or fault

        quantized = [layer for layer in self.layers if is_quantized(plan, layer)]
        count = evaluator.affordable(_SCREENING_BATCHES, _PROBE_BATCHES, passes=4 * len(quantized))
        self.screening = [self.probes[index] for index in spread(len(self.probes), count)]
        self.impacts: dict[FusedLayer, Array] = {}
        self.measured_on: dict[FusedLayer, Sequence[int]] = {}
        """It lacks the layers whose impact is only an estimate."""
        self._screened: Screening | None = None
        measured = quantized
        if not evaluator.affordable(0, 1, passes=max(len(quantized) // _PASSES_AFFORDED, 1)):
            faulty = list(filter(self.faulty, quantized))
            measured = faulty[:_MOST_MEASURED]
            rest = {layer: self._local_noise(layer) for layer in quantized if layer not in measured}
            self._screened = Screening(rest, self._measure_stretches, _STRETCHES[loses_accuracy and not faulty])
            self.impacts = self._screened.estimates()
        self.measure(measured, self.screening, "Measuring each layer's impact")

    def _local_noise(self, layer: FusedLayer) -> float:
        return total_errors(layer, self.errors).relative_noise

    def _measure_stretches(self, stretches: Sequence[Stretch]) -> Array:
        parts = [[self.own[layer] for layer in stretch] for stretch in stretches]
        plans = [
            self.plan.only((n for p in own for n in p.by_tensor), (n for p in own for n in p.weights)) for own in parts
        ]
        return self.evaluator.impacts(self.candidate, plans, self.screening, "Screening layers")

    def measure(self, layers: Sequence[FusedLayer], batches: Sequence[int], stage: str) -> None:
        layers = [layer for layer in layers if self.measured_on.get(layer) != batches]
        impacts = self.evaluator.impacts(self.candidate, [self.own[layer] for layer in layers], batches, stage)
        self.impacts.update(zip(layers, impacts, strict=True))
        self.measured_on.update(dict.fromkeys(layers, batches))

    def faulty(self, layer: FusedLayer) -> list[str]:
        return [name for name in self.own[layer].by_tensor if self.faults[name]]

    def harm(self, layer: FusedLayer) -> float:
        return float(self.impacts[layer].max())

    def share(self, layer: FusedLayer) -> float:
        return self.harm(layer) / sum(map(self.harm, self.impacts))

    def blame(self, loses_accuracy: bool) -> list[FusedLayer]:
        """Harmful faulty ranges; failing those, the layers behind a loss of accuracy. Worst first."""
        ranked = sorted(self.impacts, key=self.harm, reverse=True)
        faulty = [layer for layer in ranked if self.faulty(layer)]
        self.measure(faulty[:_MOST_CONTENDERS], self.probes, "Confirming suspects")
        sound = sum((self.impacts[layer] for layer in ranked if not self.faulty(layer)), np.zeros(()))
        limit = np.maximum(_MATERIAL * sound, _NEGLIGIBLE)
        blamed = [layer for layer in faulty if np.any(self.impacts[layer] >= limit)]
        if loses_accuracy and ranked and not blamed:
            if self._screened:
                self._screened.narrow(_SUSPECT_SHARE * 2 / 3)
                self.measured_on |= dict.fromkeys(self._screened.alone(), self.screening)
                self.impacts |= self._screened.estimates()
                ranked.sort(key=self.harm, reverse=True)
            runners_up = (layer for layer in ranked[1:_MOST_CONTENDERS] if self.share(layer) >= _SUSPECT_SHARE / 3)
            contenders = [ranked[0], *runners_up]
            self.measure(contenders, self.probes, "Confirming suspects")
            worst = max(contenders, key=self.harm)
            blamed = [layer for layer in contenders if layer is worst or self.share(layer) >= _SUSPECT_SHARE]
        return sorted(blamed, key=self.harm, reverse=True)

    def suspects(self, blamed: Sequence[FusedLayer]) -> tuple[Suspect, ...]:
        mixed = [
            layer
            for layer in blamed
            if self.own[layer].roundings and self.own[layer].weights and not self.faulty(layer)
            if (total := total_errors(layer, self.errors)).weights >= _LOPSIDED * total.local
        ]
        parts = [
            part for layer in mixed for part in (Plan(weights=self.own[layer].weights), Plan(self.own[layer].roundings))
        ]
        harms = (
            self.evaluator.impacts(self.candidate, parts, self.screening, "Finding causes").max(axis=1).reshape(-1, 2)
        )
        by_weights = {layer for layer, (weights, ranges) in zip(mixed, harms, strict=True) if weights > ranges}
        return tuple(self._suspect(layer, layer in by_weights or not self.own[layer].roundings) for layer in blamed)

    def _suspect(self, layer: FusedLayer, by_weights: bool) -> Suspect:
        tensor: str | None = None
        cause: Cause = "weights"
        total = total_errors(layer, self.errors)
        evidence = f"rounding its weights alone leaves {sqnr_db(total.signal, total.weights):.0f} dB at its output"
        if not by_weights:
            tensor = max(self.faulty(layer) or self.own[layer].by_tensor, key=lambda name: self.errors[name].local)
            errors = self.errors[tensor]
            cause = self.faults[tensor] or ("clipping" if errors.clipping > errors.rounding else "rounding")
            evidence = _describe_range(cause, self.plan.by_tensor[tensor][0].quantizer, self.peaks[tensor], errors)
        return Suspect(
            layer=layer.name,
            nodes=self._nodes(layer),
            tensor=tensor,
            cause=cause,
            impact_sqnr_db=decibels(self.harm(layer)),
            impact_share=round(self.share(layer), 4),
            evidence=evidence,
        )

    def _nodes(self, layer: FusedLayer) -> tuple[str, ...]:
        names = self.evaluator.reference.layout.network.layer_names
        return tuple(names[node] for node in layer.nodes)

    def _count(self, batches: Sequence[int]) -> int:
        return self.evaluator.reference.count(batches)

    def row(self, layer: FusedLayer) -> Layer:
        total, measured = total_errors(layer, self.errors), layer in self.impacts
        format = self.plan.formats.get(layer.head.id) if layer.nodes else self.own[layer].formats_used[0]

        def ratio(noise: float) -> float | None:
            return sqnr_db(total.signal, noise) if noise else None

        return Layer(
            name=layer.name,
            nodes=self._nodes(layer),
            ops=tuple(node.op for node in layer.nodes) or ("Input",),
            inputs=layer.inputs,
            outputs=layer.outputs,
            precision="int8" if format is INT8 else "float",
            format=format.name if format else None,
            macs=layer.work,
            local_sqnr_db=sqnr_db(total.signal, total.local) if is_quantized(self.plan, layer) else None,
            clipping_sqnr_db=ratio(total.clipping),
            rounding_sqnr_db=ratio(total.rounding),
            weights_sqnr_db=ratio(total.weights),
            cumulative_sqnr_db=sqnr_db(total.signal, total.cumulative),
            impact_sqnr_db=decibels(self.harm(layer)) if measured else None,
            impact_share=round(self.share(layer), 4) if measured else None,
            impact_samples=self._count(self.measured_on.get(layer, ())),
        )

    def tensor_range(
        self, name: str, histogram: Histogram | None = None, outliers: Outliers | None = None
    ) -> TensorRange:
        quantizer = self.plan.by_tensor[name][0].quantizer
        return TensorRange(
            tensor=name,
            range=reported(quantizer.range),
            peak=reported(self.peaks[name]),
            clipped_share=round(self.errors[name].clipped_share, 6),
            fault=self.faults.get(name),
            histogram=histogram,
            outliers=outliers,
            format=quantizer.format.name,
            underflows_below=None if quantizer.format.is_integer else reported(quantizer.finest),
            underflowed_share=round(self.errors[name].underflowed_share, 6),
        )

    def notes(self) -> tuple[str, ...]:
        first, confirmed = self._count(self.screening), self._count(self.probes)
        more = f", or {confirmed} for suspects" if confirmed > first else ""
        notes = [
            f"Layer errors are from {counted(self._count(self.compared), 'sample')}, and impact from {first}{more}."
        ]
        if self._screened:
            notes.append(
                f"Layers were screened in stretches. Impact was measured for {len(self.measured_on)} that could be "
                f"suspects, and is an estimate for the other {len(self.impacts) - len(self.measured_on):,}."
            )
        return tuple(notes)


def _describe_range(cause: Cause, quantizer: Quantizer, peak: float, errors: Errors) -> str:
    if cause == "invalid-scale":
        return f"the scale is {number(quantizer.scale)}, so every value is lost"
    format = quantizer.format
    precision = f"{format.label} keeps {counted(format.significant_bits, 'significant bit')}"
    if not quantizer.has_range:
        return f"values reach {number(peak)}, under scales that are computed at run time, and {precision}"
    sizes = f"range {number(quantizer.range)}, values reach {number(peak)}"
    if cause in ("range-clips", "clipping"):
        return f"{sizes}, so {percent(errors.clipped_share)} of the non-zero values are clipped"
    if not format.is_integer:
        lost = f"{percent(errors.underflowed_share)} of the non-zero values underflow {format.label}"
        return f"{sizes}, so {lost}" if cause == "range-too-wide" else f"{sizes}; {precision}, and {lost}"
    if cause == "range-too-wide":
        return f"{sizes}, so values span {round(peak / quantizer.scale)} of the {quantizer.steps} steps"
    typical = math.sqrt(errors.signal / max(errors.nonzero, 1)) / quantizer.scale
    return f"{sizes}, but a typical value spans only {number(typical)} of the {quantizer.steps} steps"
