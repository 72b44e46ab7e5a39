"""Whether a repair is proven, and the sentence that says so."""

from collections.abc import Sequence

from int8doctor.records.repair import Fallback, RangeChange
from int8doctor.records.report import Verdict
from int8doctor.repair.repairing import Repair
from int8doctor.wording import counted, percent, score_text


def judge(repair: Repair, changes: Sequence[RangeChange], fallback: Fallback) -> tuple[Verdict, str]:
    outcome = repair.best.outcome
    weakest = outcome.scores[repair.goal.weakest(outcome)]
    goal = repair.goal.scores[weakest.key]
    done = [f"{counted(len(changes), 'range')} changed"] if changes else []
    done += [f"{counted(len(fallback.layers), 'layer')} in float"] if fallback.layers else []
    steps = " and ".join(done) or "no change"
    share = f"{percent(outcome.share)} of the work in INT8"
    if repair.goal.is_met(outcome) and all(score.status != "fail" for score in repair.after):
        doubtful = any(score.status == "doubtful" for score in repair.after)
        held = "; the held-out samples fall a little short" if doubtful else ""
        return "pass", f"{weakest.metric} meets the goal of {goal:g} with {steps}, and {share}{held}"
    if (weakest.value or 0) >= goal:
        return "fail", (
            f"the goal of {goal:g} was met on the samples that the search used, but not on the held-out ones; "
            "give more samples, or use quantization-aware training (QAT)"
        )
    return "fail", (
        f"the goal of {goal:g} is out of reach: {weakest.metric} gets to {score_text(weakest.value or 0)} with "
        f"{steps}, and {share}; use quantization-aware training (QAT), or lower --min-score or --min-int8-share"
    )
