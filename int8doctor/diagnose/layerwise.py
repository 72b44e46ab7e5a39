"""Ranking layers by the harm that their own error does, and naming the suspects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from int8doctor.diagnose.faults import describe_range, range_fault
from int8doctor.diagnose.probes import Site, measure_errors, measure_histograms, measure_impacts, screened, sites_of
from int8doctor.evaluate.evaluator import Bench, spread
from int8doctor.graph.network import Array
from int8doctor.metrics.noise import decibels, sqnr_db
from int8doctor.quant.plan import Plan
from int8doctor.records.comparison import Cause, Histogram, Layer, SampleSet, Suspect, TensorRange
from int8doctor.records.scales import reported
from int8doctor.wording import counted

_COMPARED_BATCHES = (4, 32)
_PROBE_BATCHES = 8
_SCREENING_BATCHES = 2
_MOST_CONTENDERS = 8
_MATERIAL = 0.5
"""A faulty range does harm once its noise is this share of all sound layers' noise together."""
_NEGLIGIBLE = 1e-7
_SUSPECT_SHARE = 0.08


@dataclass(frozen=True)
class Layerwise:
    layers: tuple[Layer, ...]
    ranges: tuple[TensorRange, ...]
    suspects: tuple[Suspect, ...]
    first_divergent: Suspect | None
    notes: tuple[str, ...]


def compare_layers(
    bench: Bench, plan: Plan, peaks: Mapping[str, float], samples: SampleSet, loses_accuracy: bool
) -> Layerwise:
    study = _Study(bench, plan, peaks, samples)
    blamed = study.blame(loses_accuracy)
    suspects = study.suspects(blamed)
    earliest = min(blamed, key=study.sites.index, default=None)
    histograms = measure_histograms(
        bench, [s.tensor for s in suspects[:_MOST_CONTENDERS] if s.tensor], peaks, study.probes[::2]
    )
    return Layerwise(
        layers=tuple(map(study.layer, study.sites)),
        ranges=tuple(study.tensor_range(name, histograms.get(name)) for name in study.faults),
        suspects=suspects,
        first_divergent=suspects[blamed.index(earliest)] if earliest else None,
        notes=study.notes(),
    )


class _Study:
    """Local errors of all layers, and their impacts: first on a few samples, then on more for contenders."""

    def __init__(self, bench: Bench, plan: Plan, peaks: Mapping[str, float], samples: SampleSet) -> None:
        self.bench, self.plan, self.peaks = bench, plan, peaks
        self.sites = sites_of(bench.layout, plan)
        self.probes = spread(len(bench.samples), _PROBE_BATCHES)
        self.compared = spread(len(bench.samples), bench.affordable(*_COMPARED_BATCHES, passes=4))
        self.errors = measure_errors(bench, plan, self.sites, self.compared)
        self.faults: dict[str, Cause | None] = {}
        for site in self.sites:
            for rounding in site.own.roundings:
                name = rounding.tensor
                fault = range_fault(rounding.quantizer, peaks[name], self.errors[name], samples)
                self.faults[name] = self.faults.get(name) or fault

        worth_measuring = screened(self.sites, self.errors, {name for name, fault in self.faults.items() if fault})
        self.impacts: dict[Site, Array] = {}
        self.measured_on: dict[Site, Sequence[int]] = {}
        count = bench.affordable(_SCREENING_BATCHES, _PROBE_BATCHES, passes=4 * len(worth_measuring))
        self.screening = [self.probes[index] for index in spread(len(self.probes), count)]
        self.measure(worth_measuring, self.screening, "Measuring each layer's impact")

    def measure(self, sites: Sequence[Site], batches: Sequence[int], stage: str) -> None:
        sites = [site for site in sites if self.measured_on.get(site) != batches]
        impacts = measure_impacts(self.bench, [site.own for site in sites], batches, stage)
        self.impacts.update(zip(sites, impacts, strict=True))
        self.measured_on.update(dict.fromkeys(sites, batches))

    def faulty(self, site: Site) -> list[str]:
        return [name for name in site.own.by_tensor if self.faults[name]]

    def harm(self, site: Site) -> float:
        return float(self.impacts[site].max())

    def share(self, site: Site) -> float:
        return self.harm(site) / sum(map(self.harm, self.impacts))

    def blame(self, loses_accuracy: bool) -> list[Site]:
        """Harmful faulty ranges; failing those, the layers behind a loss of accuracy. Worst first."""
        ranked = sorted(self.impacts, key=self.harm, reverse=True)
        faulty = [site for site in ranked if self.faulty(site)]
        self.measure(faulty[:_MOST_CONTENDERS], self.probes, "Confirming suspects")
        sound = sum((self.impacts[site] for site in ranked if not self.faulty(site)), np.zeros(()))
        limit = np.maximum(_MATERIAL * sound, _NEGLIGIBLE)
        blamed = [site for site in faulty if np.any(self.impacts[site] >= limit)]
        if loses_accuracy and ranked and not blamed:
            runners_up = (site for site in ranked[1:_MOST_CONTENDERS] if self.share(site) >= _SUSPECT_SHARE / 3)
            contenders = [ranked[0], *runners_up]
            self.measure(contenders, self.probes, "Confirming suspects")
            worst = max(contenders, key=self.harm)
            blamed = [site for site in contenders if site is worst or self.share(site) >= _SUSPECT_SHARE]
        return sorted(blamed, key=self.harm, reverse=True)

    def suspects(self, blamed: Sequence[Site]) -> tuple[Suspect, ...]:
        mixed = [site for site in blamed if site.own.roundings and site.own.weights and not self.faulty(site)]
        parts = [part for site in mixed for part in (Plan(weights=site.own.weights), Plan(site.own.roundings))]
        harms = measure_impacts(self.bench, parts, self.screening, "Finding causes").max(axis=1).reshape(-1, 2)
        by_weights = {site for site, (weights, ranges) in zip(mixed, harms, strict=True) if weights > ranges}
        return tuple(self._suspect(site, site in by_weights or not site.own.roundings) for site in blamed)

    def _suspect(self, site: Site, by_weights: bool) -> Suspect:
        tensor: str | None = None
        cause: Cause = "weights"
        total = site.total(self.errors)
        evidence = f"rounding its weights alone leaves {sqnr_db(total.signal, total.weights):.0f} dB at its output"
        if not by_weights:
            tensor = max(self.faulty(site) or site.own.by_tensor, key=lambda name: self.errors[name].local)
            errors = self.errors[tensor]
            cause = self.faults[tensor] or ("clipping" if errors.clipping > errors.rounding else "rounding")
            evidence = describe_range(cause, self.plan.by_tensor[tensor][0].quantizer, self.peaks[tensor], errors)
        return Suspect(
            layer=site.name,
            nodes=self._nodes(site),
            tensor=tensor,
            cause=cause,
            impact_sqnr_db=decibels(self.harm(site)),
            impact_share=round(self.share(site), 4),
            evidence=evidence,
        )

    def _nodes(self, site: Site) -> tuple[str, ...]:
        names = self.bench.layout.network.layer_names
        return tuple(names[node] for node in site.group.nodes) if site.group else ()

    def _count(self, batches: Sequence[int]) -> int:
        return self.bench.samples.subset(batches).count

    def layer(self, site: Site) -> Layer:
        total, group, measured = site.total(self.errors), site.group, site in self.impacts

        def ratio(noise: float) -> float | None:
            return sqnr_db(total.signal, noise) if noise else None

        return Layer(
            name=site.name,
            nodes=self._nodes(site),
            ops=tuple(node.op for node in group.nodes) if group else ("Input",),
            inputs=group.inputs if group else (),
            outputs=site.outputs,
            precision="int8" if group is None or group.head.id in self.plan.int8 else "float",
            macs=group.macs if group else 0,
            local_sqnr_db=sqnr_db(total.signal, total.local) if site.is_quantized else None,
            clipping_sqnr_db=ratio(total.clipping),
            rounding_sqnr_db=ratio(total.rounding),
            weights_sqnr_db=ratio(total.weights),
            cumulative_sqnr_db=sqnr_db(total.signal, total.cumulative),
            impact_sqnr_db=decibels(self.harm(site)) if measured else None,
            impact_share=round(self.share(site), 4) if measured else None,
            impact_samples=self._count(self.measured_on[site]) if measured else 0,
        )

    def tensor_range(self, name: str, histogram: Histogram | None) -> TensorRange:
        return TensorRange(
            tensor=name,
            range=reported(self.plan.by_tensor[name][0].quantizer.range),
            peak=reported(self.peaks[name]),
            clipped_share=round(self.errors[name].clipped_share, 6),
            fault=self.faults[name],
            histogram=histogram,
        )

    def notes(self) -> tuple[str, ...]:
        first, confirmed = self._count(self.screening), self._count(self.probes)
        more = f", or {confirmed} for suspects" if confirmed > first else ""
        notes = [
            f"Layer errors are from {counted(self._count(self.compared), 'sample')}, and impact from {first}{more}."
        ]
        if (quantized := sum(site.is_quantized for site in self.sites)) > len(self.impacts):
            notes.append(
                f"The {quantized:,} quantized layers were screened, and impact was measured for {len(self.impacts)}: "
                "faulty ranges, Concats, the last layers, and those with the worst local error."
            )
        return tuple(notes)
