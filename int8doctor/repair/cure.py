"""The cheapest repair that meets a goal: better ranges first, then the fewest layers in float."""

from collections.abc import Sequence

from int8doctor.config import Settings
from int8doctor.diagnose.probes import layers_of, measure_errors, own_part, screened
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.reference import spread
from int8doctor.evaluate.statistics import gather
from int8doctor.graph.fusion import FusedLayer
from int8doctor.metrics.scorer import relative_noise
from int8doctor.quant.float_layers import int8_readers, left_int8
from int8doctor.quant.placement import place
from int8doctor.quant.plan import Plan
from int8doctor.records.repair import TradeOff
from int8doctor.repair.fallback_search import NoiseSource, search_fallback
from int8doctor.repair.goal import Goal, Trial
from int8doctor.repair.range_sets import GIVEN, Ranges, as_table, candidates, families

_MOST_TRIAL_BATCHES = 96
_MOST_TUNED = 6
_CLEAR_GAIN = 0.6
"""One tensor's noise on a few samples jitters, so another range must cut it to this share."""
_DEFAULT_LEAST_INT8 = 0.5
_TOLERATED_NOISE = 1.5
"""The given ranges are kept while their noise is within this factor of the best."""
_SWITCH_COST = 0.002
"""Even a layer without weights costs reformats when it leaves INT8."""
_STEP_NAMES = {
    GIVEN: "the given ranges, faults mended",
    "entropy": "entropy ranges",
    "minmax": "min-max ranges",
    "percentile": "percentile ranges",
    "mse": "least-squares ranges",
}


class Cure:
    """Runs the search when made. Everything is chosen on the batches `choice`."""

    def __init__(self, evaluator: Evaluator, choice: Sequence[int], settings: Settings) -> None:
        self._settings, self._float = settings, evaluator.reference.unquantized
        self._evaluator, self._layout = evaluator, evaluator.reference.model.layout
        self._batches = [choice[index] for index in spread(len(choice), _MOST_TRIAL_BATCHES)]
        self.sample_count = evaluator.reference.count(self._batches)
        self._trials: list[Trial] = []
        self.minimal = True
        options = self._options(choice)

        tried = {name: self._try(_STEP_NAMES[name], ranges) for name, ranges in options.items()}
        is_explicit = self._settings.min_score is not None
        self.goal = Goal(evaluator.scorer.metrics, tried.values(), is_explicit)
        self._weights = self.goal.metric_weights(tried["minmax"])
        # The default goal is itself drawn from these trials, and already leaves room for luck.
        passing = [t for t in tried.values() if (self._is_safe(t) if is_explicit else self.goal.is_met(t))]
        self.best = min(passing or tried.values(), key=self._harm)
        if tried.get(GIVEN) in passing and self._harm(tried[GIVEN]) <= _TOLERATED_NOISE * self._harm(self.best):
            self.best = tried[GIVEN]
        if not passing:
            self._weights = self.goal.metric_weights(self.best)
            self._tune_then_fall_back(options)

    def _options(self, choice: Sequence[int]) -> dict[str, Ranges]:
        evaluator, loaded = self._evaluator, self._evaluator.reference.model
        distributions = gather(evaluator, choice, set(evaluator.reference.layout.boundaries()))
        self.peaks = {name: distribution.top for name, distribution in distributions.items()}
        given = None if loaded.scales_are_foreign else loaded.table
        return candidates(
            self._layout, distributions, given, self._settings.percentile, evaluator.reference.count(choice)
        )

    def _try(self, step: str, ranges: Ranges, in_float: frozenset[FusedLayer] = frozenset()) -> Trial:
        plan = place(self._layout, as_table(ranges), in_float)
        tallies = self._evaluator.evaluate(self._float.with_plan(plan), self._batches, f"Trying {step}")
        scores = {score.key: score for score in self._evaluator.scorer.scores(tallies)}
        self._trials.append(Trial(step, ranges, plan, scores, relative_noise(tallies)))
        return self._trials[-1]

    def _harm(self, trial: Trial) -> float:
        return float(trial.noise @ self._weights)

    def _is_safe(self, trial: Trial) -> bool:
        return self.goal.overshoot(trial, self._trials) <= 1

    def _some_batches(self, fewest: int, most: int) -> list[int]:
        count = self._evaluator.affordable(fewest, most)
        return [self._batches[index] for index in spread(len(self._batches), count)]

    def _impacts(self, plans: Sequence[Plan], batches: Sequence[int], stage: str) -> list[float]:
        return (self._evaluator.impacts(self._float, plans, batches, stage) @ self._weights).tolist()

    def _tune_then_fall_back(self, options: dict[str, Ranges]) -> None:
        plan = self.best.plan
        layers = screened(
            layers_of(self._evaluator.reference.layout, plan),
            plan,
            measure_errors(self._evaluator, self._float.with_plan(plan), self._batches[:2]),
        )
        related = families(self._layout, plan, self.best.ranges)
        leaders = [name for layer in layers for name in own_part(plan, layer).by_tensor if name in related]
        plans = [plan.only(related[name]) for name in leaders]
        noises = dict(zip(leaders, self._impacts(plans, self._some_batches(4, 8), "Weighing ranges"), strict=True))
        noises |= self._tune(sorted(noises, key=noises.__getitem__, reverse=True)[:_MOST_TUNED], related, options)
        if self._is_safe(self.best):
            return

        readers = int8_readers(self._layout, plan)
        sources = [
            NoiseSource(frozenset().union(*(readers[member] for member in related[name])), noise)
            for name, noise in noises.items()
        ]
        weighted = [layer for layer in layers if own_part(plan, layer).weights]
        plans = [plan.only(weights=[group.head.id]) for group in weighted]
        impacts = self._impacts(plans, self._some_batches(2, 8), "Weighing weights")
        self._fall_back([*sources, *(NoiseSource(frozenset([g]), n) for g, n in zip(weighted, impacts, strict=True))])

    def _tune(self, worst: list[str], related: dict[str, list[str]], options: dict[str, Ranges]) -> dict[str, float]:
        """Give each of the most harmful tensors the method that suits it. Returns their noises afterwards."""
        start = self.best
        rivals = (options["minmax"], options["percentile"], options["mse"], start.ranges)
        tries = list(dict.fromkeys((name, ranges[name]) for name in worst for ranges in rivals))
        plans = [
            start.plan.only(related[name]).with_ranges(dict.fromkeys(related[name], choice.range))
            for name, choice in tries
        ]
        measured = dict(zip(tries, self._impacts(plans, self._some_batches(4, 32), "Tuning ranges"), strict=True))
        # Sorted worst first, so that each tensor's best choice is written last.
        better = [t for t in tries if measured[t] < _CLEAR_GAIN * measured[t[0], start.ranges[t[0]]]]
        better.sort(key=measured.__getitem__, reverse=True)
        ranges = start.ranges | {member: choice for name, choice in better for member in related[name]}
        if ranges != start.ranges:
            self.best = min(start, self._try("ranges tuned by tensor", ranges), key=self._harm)
        return {name: measured[name, self.best.ranges[name]] for name in worst}

    def _fall_back(self, sources: Sequence[NoiseSource[FusedLayer]]) -> None:
        start, groups = self.best, self._layout.layers
        total = max(1, sum(group.macs for group in groups))
        least_int8 = self._settings.min_int8_share
        budget = start.plan.int8_share(groups) - (_DEFAULT_LEAST_INT8 if least_int8 is None else least_int8)
        trials = {frozenset[FusedLayer](): start}

        def overshoot(layers: frozenset[FusedLayer]) -> float:
            if layers not in trials:
                trials[layers] = self._try("layers in float", start.ranges, layers)
            return self.goal.overshoot(trials[layers], self._trials)

        shares = {group: group.macs / total for group in groups}
        search = search_fallback(sources, shares, _SWITCH_COST, budget, overshoot, self._evaluator.affordable(8, 40))
        self.best, self.minimal = trials[search.chosen], search.stopped == "minimal"
        if search.stopped == "out-of-reach":  # with the reserve; the bare goal may still have been met
            met = [trial for trial in trials.values() if self.goal.is_met(trial)]
            self.best = max(met, key=lambda trial: trial.plan.int8_share(groups), default=self.best)

    def trade_off(self) -> tuple[TradeOff, ...]:
        key = self.goal.weakest(self.best)
        return tuple(
            TradeOff(
                step=trial.step,
                score=trial.scores[key].value or 0,
                int8_share=round(trial.plan.int8_share(self._layout.layers), 6),
                float_layers=len(left_int8(self._layout, self._trials[0].plan, trial.plan)),
                chosen=trial is self.best,
            )
            for trial in self._trials
        )
