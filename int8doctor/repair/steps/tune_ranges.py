"""Giving each of the most harmful tensors the calibration method that suits it."""

from collections.abc import Iterator, Sequence

from int8doctor.repair.blame import tensor_harms
from int8doctor.repair.range_sets import families
from int8doctor.repair.search import Search
from int8doctor.repair.trial import Ranges, Trial

_MOST_TUNED = 6
_CLEAR_GAIN = 0.6
"""One tensor's noise on a few samples jitters, so another range must cut it to this share."""


def tune_ranges(start: Trial, search: Search, rivals: Sequence[Ranges]) -> Iterator[Trial]:
    if search.meets_goal(start):
        return
    candidate, ranges = start.candidate, start.attempt.ranges
    related = families(candidate.layout, candidate.plan, ranges)
    harms = tensor_harms(start, search, related)
    worst = sorted(harms, key=harms.__getitem__, reverse=True)[:_MOST_TUNED]
    tries = list(dict.fromkeys((name, rival[name]) for name in worst for rival in (*rivals, ranges)))
    plans = [
        candidate.plan.only(related[name]).with_ranges(dict.fromkeys(related[name], choice.range))
        for name, choice in tries
    ]
    impacts = search.impacts(candidate, plans, search.some_batches(4, 32), "Tuning ranges")
    measured = dict(zip(tries, impacts, strict=True))
    # Sorted worst first, so that each tensor's best choice is written last.
    better = [t for t in tries if measured[t] < _CLEAR_GAIN * measured[t[0], ranges[t[0]]]]
    better.sort(key=measured.__getitem__, reverse=True)
    tuned = ranges | {member: choice for name, choice in better for member in related[name]}
    if tuned != ranges:
        yield search.score("ranges tuned by tensor", start.attempt.placed(ranges=tuned))
