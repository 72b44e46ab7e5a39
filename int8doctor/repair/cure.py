"""The cheapest repair that meets a goal: better ranges first, then the fewest layers in float."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from int8doctor.diagnose.bench import Bench, spread
from int8doctor.diagnose.probes import MOST_MEASURED, Site, measure_errors, measure_impacts, sites_of
from int8doctor.diagnose.scoring import relative_noise
from int8doctor.errors import InputError
from int8doctor.graph.groups import Group
from int8doctor.graph.network import Array
from int8doctor.graph.placement import place
from int8doctor.graph.plan import Plan
from int8doctor.records.comparison import OutputScore
from int8doctor.records.repair import TradeOff
from int8doctor.repair.candidates import GIVEN, Ranges, as_table, candidates
from int8doctor.repair.fallback_search import NoiseSource, search_fallback
from int8doctor.repair.pins import int8_readers
from int8doctor.repair.statistics import gather
from int8doctor.wording import counted

_MOST_TRIAL_BATCHES = 96
_IMPACT_BATCHES = 4
_TUNING_BATCHES = 8
_MOST_TUNED = 8
_DEFAULT_SLACK = 0.02
"""The default goal is this far under the best all-INT8 score."""
_DEFAULT_LEAST_INT8 = 0.5
_TOLERATED_NOISE = 1.5
"""The given ranges are kept while their noise is within this factor of the best."""
_SWITCH_COST = 0.0005
"""Even a layer without weights costs a reformat when it leaves INT8."""
_STEP_NAMES = {
    GIVEN: "the given ranges, faults mended",
    "entropy": "entropy ranges",
    "minmax": "min-max ranges",
    "percentile": "percentile ranges",
    "mse": "least-squares ranges",
}


@dataclass(frozen=True, eq=False)
class Trial:
    step: str
    ranges: Ranges
    in_float: frozenset[Group]
    plan: Plan
    scores: tuple[OutputScore, ...]
    noise: Array
    """For each judge."""


class Cure:
    """Runs the search when made. Everything is chosen on the batches `choice`."""

    def __init__(self, bench: Bench, choice: Sequence[int]) -> None:
        self._bench, self._layout = bench, bench.subject.layout
        self._batches = [choice[index] for index in spread(len(choice), _MOST_TRIAL_BATCHES)]
        self.sample_count = bench.samples.subset(self._batches).count
        self._trials: list[Trial] = []
        self.minimal = True
        options = self._options(choice)
        bench.keep_outputs(self._batches)

        tried = {name: self._try(_STEP_NAMES[name], ranges) for name, ranges in options.items()}
        self.goals = self._goals(tried.values())
        self._weights = self._judge_weights(tried["minmax"])
        self.best = self._best_ranges(tried)
        if self.margin(self.best.scores) < 0:
            self._weights = self._judge_weights(self.best)
            self._tune_then_fall_back(options)

    def _options(self, choice: Sequence[int]) -> dict[str, Ranges]:
        bench, subject = self._bench, self._bench.subject
        distributions = gather(bench, choice, set(bench.layout.boundaries()))
        self.peaks = {name: distribution.top for name, distribution in distributions.items()}
        given = None if subject.scales_are_foreign else subject.table
        inputs = {spec.name for spec in self._layout.network.inputs}
        return candidates(distributions, given, inputs, bench.settings.percentile)

    def _try(self, step: str, ranges: Ranges, in_float: frozenset[Group] = frozenset()) -> Trial:
        plan = place(self._layout, as_table(ranges), in_float)
        tallies = self._bench.evaluate(plan, self._batches, f"Trying {step}")
        scores = self._bench.scorer.scores(tallies)
        self._trials.append(Trial(step, ranges, in_float, plan, scores, relative_noise(tallies)))
        return self._trials[-1]

    def _goals(self, trials: Iterable[Trial]) -> dict[tuple[str, str], float]:
        goals: dict[tuple[str, str], float] = {}
        for score in (score for trial in trials for score in trial.scores if score.value is not None):
            near_best = (
                round((score.value or 0) - _DEFAULT_SLACK, 3) if self._bench.settings.min_score is None else 0
            )
            key = score.name, score.metric
            goals[key] = max(goals.get(key, 0), score.threshold, near_best)
        if not goals:
            raise InputError(
                "the FP32 model finds nothing in these samples; give samples like those of deployment"
            )
        return goals

    def weakest(self, scores: Iterable[OutputScore]) -> OutputScore | None:
        scored = (s for s in scores if s.value is not None and (s.name, s.metric) in self.goals)
        return min(scored, key=lambda s: (s.value or 0) - self.goals[s.name, s.metric], default=None)

    def margin(self, scores: Iterable[OutputScore]) -> float:
        score = self.weakest(scores)
        return (score.value or 0) - self.goals[score.name, score.metric] if score else -1.0

    def _judge_weights(self, trial: Trial) -> Array:
        """Weights that put the judges' noises on one scale, by how much of its allowed loss each one uses."""
        used = {
            key: (1.001 - score.value) / (1.001 - self.goals[key])
            for score in trial.scores
            if score.value is not None and (key := (score.name, score.metric)) in self.goals
        }
        judges = self._bench.scorer.judges
        return np.array([used.get((judge.output, judge.metric), 0) ** 2 for judge in judges]) / trial.noise

    def _harm(self, trial: Trial) -> float:
        return float(trial.noise @ self._weights)

    def _best_ranges(self, tried: dict[str, Trial]) -> Trial:
        """Judged by noise, which few samples measure far better than they measure a score."""
        least = min(map(self._harm, tried.values()))
        near = [trial for trial in tried.values() if self._harm(trial) <= _TOLERATED_NOISE * least]
        passing = [trial for trial in near if self.margin(trial.scores) >= 0]
        if tried.get(GIVEN) in passing:
            return tried[GIVEN]
        return min(
            passing or [t for t in tried.values() if self.margin(t.scores) >= 0] or near, key=self._harm
        )

    def _impacts(self, plans: Sequence[Plan], batches: int, stage: str) -> list[float]:
        indices = [self._batches[index] for index in spread(len(self._batches), batches)]
        return (measure_impacts(self._bench, plans, indices, stage) @ self._weights).tolist()

    def _contenders(self, plan: Plan) -> list[Site]:
        sites = [site for site in sites_of(self._bench.layout, plan) if site.is_quantized]
        if len(sites) <= MOST_MEASURED:
            return sites
        errors = measure_errors(
            self._bench, plan, sites_of(self._bench.layout, plan), self._batches[:_IMPACT_BATCHES]
        )
        return sorted(sites, key=lambda site: site.total(errors).relative_noise, reverse=True)[:MOST_MEASURED]

    def _tune_then_fall_back(self, options: dict[str, Ranges]) -> None:
        plan = self.best.plan
        sites = self._contenders(plan)
        tensors = [name for site in sites for name in site.own.by_tensor]
        weights = [node for site in sites for node in site.own.weights]
        plans = [*(plan.only([name]) for name in tensors), *(plan.only(weights=[node]) for node in weights)]
        impacts = self._impacts(plans, _IMPACT_BATCHES, "Measuring each layer's impact")
        by_tensor = dict(zip(tensors, impacts, strict=False))
        by_weights = dict(zip(weights, impacts[len(tensors) :], strict=True))
        self._tune(by_tensor, options)
        if self.margin(self.best.scores) < 0:
            self._fall_back(by_tensor, by_weights)

    def _tune(self, impacts: dict[str, float], options: dict[str, Ranges]) -> None:
        """Give each of the most harmful tensors the method that suits it. Updates `impacts`."""
        start, worst = self.best, sorted(impacts, key=impacts.__getitem__, reverse=True)[:_MOST_TUNED]
        tries = [
            (name, choice)
            for name in worst
            for choice in {
                option[name].range: option[name] for option in (*options.values(), start.ranges)
            }.values()
        ]
        plans = [start.plan.only([name]).with_ranges({name: choice.range}) for name, choice in tries]
        measured = dict(zip(tries, self._impacts(plans, _TUNING_BATCHES, "Tuning ranges"), strict=True))
        # Sorted worst first, so that each tensor's best choice is written last.
        ranges = start.ranges | dict(sorted(tries, key=measured.__getitem__, reverse=True))
        if ranges != start.ranges:
            self.best = min(start, self._try("ranges tuned by tensor", ranges), key=self._harm)
        impacts.update((name, measured[name, self.best.ranges[name]]) for name in worst)

    def _fall_back(self, by_tensor: dict[str, float], by_weights: dict[str, float]) -> None:
        start, groups = self.best, self._layout.groups
        readers = int8_readers(self._layout, start.plan)
        sources = [NoiseSource(readers[name], noise) for name, noise in by_tensor.items()]
        sources += [
            NoiseSource(frozenset([g]), by_weights[g.head.id]) for g in groups if g.head.id in by_weights
        ]
        total = max(1, sum(group.macs for group in groups))
        least_int8 = self._bench.settings.min_int8_share
        budget = start.plan.int8_share(groups) - (_DEFAULT_LEAST_INT8 if least_int8 is None else least_int8)
        trials = {frozenset[Group](): start}

        def margin_of(layers: frozenset[Group]) -> float:
            if layers not in trials:
                trials[layers] = self._try(f"{counted(len(layers), 'layer')} in float", start.ranges, layers)
            return self.margin(trials[layers].scores)

        search = search_fallback(
            sources, {g: g.macs / total + _SWITCH_COST for g in groups}, budget, margin_of
        )
        self.best, self.minimal = trials[search.chosen], search.stopped == "minimal"

    def trade_off(self, metric: OutputScore) -> tuple[TradeOff, ...]:
        return tuple(
            TradeOff(
                step=trial.step,
                score=next(
                    s.value or 0 for s in trial.scores if (s.name, s.metric) == (metric.name, metric.metric)
                ),
                int8_share=round(trial.plan.int8_share(self._layout.groups), 6),
                float_layers=len(trial.in_float),
                chosen=trial is self.best,
            )
            for trial in self._trials
        )
