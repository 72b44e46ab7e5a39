"""From a route to a repair: score the starts, set the goal, search, and check on held-out samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from int8doctor.records.comparison import OutputScore
from int8doctor.records.repair import TradeOff
from int8doctor.repair.goal import Goal
from int8doctor.repair.hold_out import HoldOut
from int8doctor.repair.routes import Route
from int8doctor.repair.search import Cost, Search, search
from int8doctor.repair.trial import Trial
from int8doctor.repair.trials import Trials

_TOLERATED_HARM = 1.5
"""The user's own ranges are kept while their harm is within this factor of the least."""


@dataclass(frozen=True)
class Repair:
    best: Trial
    goal: Goal
    before: tuple[OutputScore, ...]
    """On the held-out samples, like `after`."""
    after: tuple[OutputScore, ...]
    trade_off: tuple[TradeOff, ...]


def find_repair(route: Route, trials: Trials, held_out: HoldOut, cost: Cost, least_share: float | None) -> Repair:
    evaluator, model = trials.evaluator, trials.evaluator.reference.model
    starts = [trials.score(name, attempt) for name, attempt in route.starts]
    goal = Goal(evaluator.scorer, trials.log, least_share)
    best = search(route.steps, goal, cost, _best_start(starts, route.familiar, Search(trials, goal, cost)), trials)
    given = evaluator.reference.unquantized.with_plan(model.plan)
    before = held_out.scores(given, goal) if model.table else ()
    key = goal.weakest(best.outcome)
    rows = tuple(
        TradeOff(row.step, row.scores[key].value or 0, row.share, row.float_layers, row is best.outcome)
        for row in trials.log
    )
    return Repair(best, goal, before, held_out.scores(best.candidate, goal), rows)


def _best_start(starts: Sequence[Trial], familiar: str | None, context: Search) -> Trial:
    goal = context.goal
    context.focus_on(min(starts, key=lambda trial: trial.outcome.noise.sum()))
    # The default goal is itself drawn from these trials, and already leaves room for luck.
    passing = [t for t in starts if (context.meets_goal(t) if goal.is_explicit else goal.is_met(t.outcome))]
    best = min(passing or starts, key=context.harm)
    tolerated = _TOLERATED_HARM * context.harm(best)
    return next((t for t in passing if t.outcome.step == familiar and context.harm(t) <= tolerated), best)
