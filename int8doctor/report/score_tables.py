"""Tables of output scores."""

from collections.abc import Sequence

from int8doctor.records.comparison import OutputScore
from int8doctor.report.outline.blocks import Block, Cell, Column, Paragraph, Table, Tone
from int8doctor.report.phrases import ABSENT, decibel_cell, score_cell
from int8doctor.wording import score_text

STATUS_TONES: dict[str, Tone] = {
    "pass": "good",
    "doubtful": "warning",
    "fail": "error",
    "not-judged": "quiet",
}
_NAMING = (Column("output", "name"), Column("metric", "text"))
_MOST_ROWS = 8


def _interval(score: OutputScore) -> Cell:
    return Cell("-".join(map(score_text, score.interval)) if score.interval else ABSENT, "quiet")


def worst_first(scores: Sequence[OutputScore]) -> list[OutputScore]:
    """So that a shortened table never hides a failure."""
    return sorted(scores, key=lambda score: (score.status != "fail", score.status != "doubtful"))


def _accuracy(score: OutputScore, before: OutputScore | None = None) -> Paragraph:
    earlier = f" (it was {before.int8_accuracy:.1%})" if before and before.int8_accuracy is not None else ""
    return Paragraph(
        f"Against the labels, `{score.name}` has {score.fp32_accuracy:.1%} accuracy in FP32 "
        f"and {score.int8_accuracy:.1%} in INT8{earlier}."
    )


def _is_labelled(score: OutputScore) -> bool:
    return score.fp32_accuracy is not None and score.int8_accuracy is not None


def scores(outputs: Sequence[OutputScore]) -> tuple[Block, ...]:
    columns = (
        *_NAMING,
        Column("score"),
        Column("95% interval"),
        Column("needs"),
        Column("signal to noise", detail=True),
        Column("result", "text"),
    )
    rows = tuple(
        (
            Cell(score.name),
            Cell(score.metric),
            score_cell(score.value, STATUS_TONES[score.status]),
            _interval(score),
            Cell(f"{score.threshold:g}"),
            decibel_cell(score.sqnr_db),
            Cell(score.status.replace("-", " "), STATUS_TONES[score.status]),
        )
        for score in worst_first(outputs)
    )
    return (Table(columns, rows, _MOST_ROWS), *map(_accuracy, filter(_is_labelled, outputs))) if rows else ()


def before_and_after(before: Sequence[OutputScore], after: Sequence[OutputScore]) -> tuple[Block, ...]:
    if not before or not after:
        return scores(after)
    earlier = {score.key: score for score in before}
    pairs = [(earlier.get(score.key), score) for score in worst_first(after)]
    columns = (*_NAMING, Column("before"), Column("after"), Column("95% interval"), Column("needs"))
    rows = tuple(
        (
            Cell(new.name),
            Cell(new.metric),
            score_cell(old.value, STATUS_TONES[old.status]) if old else Cell(ABSENT),
            score_cell(new.value, STATUS_TONES[new.status]),
            _interval(new),
            Cell(f"{new.threshold:g}"),
        )
        for old, new in pairs
    )
    accuracies = (_accuracy(new, old) for old, new in pairs if _is_labelled(new))
    return (Table(columns, rows, _MOST_ROWS), *accuracies)
