"""The fixes that `inspect` proposes, each tried in the simulation when the samples are real."""

from collections.abc import Mapping
from dataclasses import dataclass

from int8doctor.deploy.pins import fallback_of, int8_readers
from int8doctor.deploy.recipes import trtexec_command
from int8doctor.evaluate.evaluator import Bench
from int8doctor.metrics.scorer import Tally, worst_score
from int8doctor.quant.placement import place
from int8doctor.quant.plan import Plan
from int8doctor.records.comparison import RANGE_FAULTS, Comparison, OutputScore
from int8doctor.records.device import Target
from int8doctor.records.report import Gain, Suggestion
from int8doctor.records.scales import TRTEXEC_ALGORITHM, usable
from int8doctor.wording import counted, listed, percent

_MOST_FALLBACK_SUSPECTS = 5


@dataclass(frozen=True)
class Commands:
    """File names and commands to paste."""

    model: str
    cache: str | None
    """None when the scales are in a format that trtexec cannot read."""
    fix: str


class Adviser:
    def __init__(
        self, bench: Bench, comparison: Comparison, peaks: Mapping[str, float], before: Mapping[int, Tally]
    ) -> None:
        """`before` holds the tallies of the batches on which to try each fix."""
        self._bench, self._comparison, self._peaks, self._before = bench, comparison, peaks, before
        self._faulty = [s.tensor for s in comparison.suspects if s.tensor and s.cause in RANGE_FAULTS]
        # Behind a wrong input range, or among many wrong ones, even those that escaped notice are off.
        many = len(self._faulty) > _MOST_FALLBACK_SUSPECTS
        self._all_ranges_are_off = many or bench.subject.main_input in self._faulty
        self.corrected: tuple[OutputScore, ...] | None = None
        """The scores once faulty ranges are corrected, after `suggest`."""

    def suggest(self, commands: Commands, target: Target | None) -> tuple[Suggestion, ...]:
        if not self._comparison.suspects:
            return ()
        found = (self._better_ranges(commands), self._float_layers(commands, target))
        return tuple(filter(None, found)) or (Suggestion(title="search for a repair", command=commands.fix),)

    def _try(self, plan: Plan) -> tuple[tuple[OutputScore, ...] | None, Gain | None]:
        scorer, indices = self._bench.scorer, list(self._before)
        before = worst_score(scorer.scores(self._before.values())) if scorer.judged else None
        if before is None:
            return None, None
        scores = scorer.scores(self._bench.evaluate(plan, indices, "Trying a fix"))
        after = next(score for score in scores if score.key == before.key)
        share = round(plan.int8_share(self._bench.subject.layout.layers), 6)
        count = self._bench.samples.subset(indices).count
        return scores, Gain(before.metric, before.value or 0, after.value or 0, count, share)

    def _better_ranges(self, commands: Commands) -> Suggestion | None:
        subject, comparison, faulty = self._bench.subject, self._comparison, self._faulty
        clips = any(suspect.cause == "clipping" for suspect in comparison.suspects)
        few = bool(faulty) and not self._all_ranges_are_off
        if not (faulty or clips):
            return None
        ranges = {n: self._peaks[n] for n in (faulty if few else comparison.rounded) if usable(self._peaks[n])}
        scores, gain = self._try(subject.plan.with_ranges(ranges))
        if faulty:
            self.corrected = scores
        elif gain and gain.after <= gain.before:
            return None
        title = f"correct the range of {listed(faulty)}" if few else "calibrate again with min-max ranges"
        detail = "This sets each range to the peak of its values, and moves no layer out of INT8."
        return Suggestion(title=title, detail=detail, command=commands.fix, gain=gain)

    def _float_layers(self, commands: Commands, target: Target | None) -> Suggestion | None:
        subject, suspects = self._bench.subject, self._comparison.suspects
        layout = subject.layout
        if subject.quantized or subject.table is None or self._all_ranges_are_off:
            return None
        readers = int8_readers(layout, subject.plan)
        by_weights = {suspect.layer for suspect in suspects if suspect.tensor is None}
        groups = {group for group in layout.layers if group.name in by_weights}
        groups.update(*(readers[s.tensor] for s in suspects[:_MOST_FALLBACK_SUSPECTS] if s.tensor))
        plan = place(layout, subject.table, groups)
        fallback = fallback_of(layout, place(layout, subject.table), plan, self._peaks, target)
        _, gain = self._try(plan)
        if not fallback.layers or (gain and gain.after <= gain.before):
            return None
        needs_header = commands.cache and subject.table.algorithm != TRTEXEC_ALGORITHM
        header_warning = (
            " First give the cache an `EntropyCalibration2` header, or trtexec ignores it." if needs_header else ""
        )
        names = [layer.layer for layer in fallback.layers]
        precisions = " and ".join(sorted({layer.precision.upper() for layer in fallback.layers}))
        return Suggestion(
            title=f"run {counted(len(names), 'layer')} in {precisions}: {listed(names)}",
            detail=f"They read the suspect tensors or hold the suspect weights, and do "
            f"{percent(sum(layer.macs_share for layer in fallback.layers))} of the work.{header_warning}",
            command=trtexec_command(fallback, commands.model, commands.cache, target)
            if commands.cache
            else commands.fix,
            gain=gain,
        )
