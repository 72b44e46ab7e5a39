"""The outlines of what `fix`, `diff`, `calibrate` and `convert` report."""

from int8doctor.records.repair import Calibration, Conversion, DiffReport, FixReport, RangeDifference
from int8doctor.report import phrases, score_tables
from int8doctor.report.outline.blocks import (
    Block,
    Cell,
    Column,
    Outline,
    Paragraph,
    Section,
    Step,
    Table,
    filled,
    notes_section,
    remarks,
)
from int8doctor.report.phrases import decibel_cell, score_cell, share_cell
from int8doctor.report.text import capitalized
from int8doctor.wording import counted, listed, number, percent

_MOST_ROWS = 10


def fix_outline(report: FixReport) -> Outline:
    recipes = tuple(Step(r.title, (f"`{r.filename}`",), script=r.text) for r in report.recipes)
    confirmed = score_tables.scores(report.confirmed)
    return Outline(
        subject=phrases.subject(report.provenance),
        verdict=report.verdict,
        headline=report.summary,
        sections=filled(
            _result(report),
            Section("confirmed", "Confirmed", confirmed, phrases.SOURCES["tensorrt"]),
            _changed_ranges(report),
            _float_layers(report),
            _trade_off(report),
            Section("recipes", "Build the engine", recipes, detail=True),
            _written(report),
            notes_section(report.notes),
        ),
    )


def _result(report: FixReport) -> Section:
    share = f"{capitalized(percent(report.int8_share))} of the work runs in INT8"
    if report.before and report.int8_share != report.int8_share_before:
        share += f"; it was {percent(report.int8_share_before)}"
    samples = counted(report.held_out_samples, "held-out sample")
    blocks = (*score_tables.before_and_after(report.before, report.after), Paragraph(share + "."))
    return Section("outputs", "Before and after" if report.before else "Result", blocks, f"simulated, {samples}")


def _changed_ranges(report: FixReport) -> Section | None:
    columns = (
        Column("tensor", "name"),
        Column("before"),
        Column("after"),
        Column("change"),
        Column("method", "text"),
    )
    rows = [
        (
            Cell(change.tensor),
            Cell("none" if change.before is None else number(change.before), value=change.before),
            phrases.size_cell(change.after),
            phrases.factor_cell(change.after, change.before),
            Cell(change.method, "quiet"),
        )
        for change in report.ranges
    ]
    table = Table(columns, tuple(rows), _MOST_ROWS)
    return Section("ranges", "Changed ranges" if report.before else "Ranges", (table,)) if rows else None


def _float_layers(report: FixReport) -> Section | None:
    fallback = report.fallback
    if not fallback.layers:
        return None
    columns = (Column("layer", "name"), Column("runs in", "text"), Column("work", "share"))
    rows = tuple((Cell(f.layer), Cell(f.precision.upper()), share_cell(f.macs_share)) for f in fallback.layers)
    blocks: list[Block] = [Table(columns, rows, _MOST_ROWS)]
    if report.minimal:
        blocks.append(Paragraph("No layer that the search chose could return to INT8; each was tried."))
    if writers := [node.name for node in fallback.float_writers]:
        blocks.append(Paragraph(f"{listed(writers)} must write FP32, or these layers would still read rounded values."))
    return Section("float-layers", "Layers moved out of INT8", tuple(blocks))


def _trade_off(report: FixReport) -> Section | None:
    if len(report.trade_off) < 2:
        return None
    columns = (
        Column("step", "text"),
        Column("score"),
        Column("in INT8"),
        Column("float layers"),
        Column("result", "text"),
    )
    rows = tuple(
        (
            Cell(tried.step),
            score_cell(tried.score, "good" if tried.score >= report.goal else "plain"),
            share_cell(tried.int8_share),
            Cell(str(tried.float_layers), value=tried.float_layers),
            Cell("chosen" if tried.chosen else "", "good"),
        )
        for tried in report.trade_off
    )
    blocks: tuple[Block, ...] = (
        Table(columns, rows),
        *remarks([f"The score is {report.metric}, and the goal is {report.goal:g}."]),
    )
    basis = f"simulated, {counted(report.choice_samples, 'sample')}"
    return Section("trade-off", "Score against INT8 share", blocks, basis)


def _written(report: FixReport) -> Section:
    recipes = [recipe.filename for recipe in report.recipes]
    results = [name for name in report.written if name not in recipes]
    lines = (
        f"{label}: {listed(names, len(names))}"
        for label, names in (("Results", results), ("Recipes to build the engine", recipes))
        if names
    )
    return Section("written", "Files written", tuple(map(Paragraph, lines)))


def diff_outline(report: DiffReport) -> Outline:
    entries = [
        f"Only in the {which} file: {listed(names, _MOST_ROWS)}."
        for which, names in (("first", report.lost), ("second", report.added))
        if names
    ]
    files = [file.name for file in report.provenance.files if file.role in ("before", "after")]
    return Outline(
        subject=" to ".join(files),
        verdict=None,
        headline=report.summary,
        sections=filled(
            Section(
                "outputs",
                "INT8 against FP32",
                score_tables.before_and_after(report.before, report.after),
                "simulated",
            ),
            _differences(report),
            Section("entries", "Unmatched entries", tuple(map(Paragraph, entries))),
            notes_section(report.notes),
        ),
    )


def _differences(report: DiffReport) -> Section | None:
    if not report.changed:
        return None
    by_impact = report.ranked_by == "impact"
    columns = [Column("tensor", "name"), Column("before"), Column("after"), Column("change")]
    if by_impact:
        columns += [Column("impact before"), Column("after")]
    if with_model := any(entry.rounded is not None for entry in report.changed):
        columns.append(Column("rounded", "text", detail=by_impact))

    def row(entry: RangeDifference) -> tuple[Cell, ...]:
        sizes = map(phrases.size_cell, (entry.before, entry.after))
        cells = [Cell(entry.tensor), *sizes, phrases.factor_cell(entry.after, entry.before)]
        if by_impact:
            cells += [decibel_cell(entry.before_impact_sqnr_db), decibel_cell(entry.after_impact_sqnr_db)]
        if with_model:
            cells.append(Cell("yes") if entry.rounded else Cell("no", "quiet"))
        return tuple(cells)

    key = ["Impact is the output with only this tensor rounded. Higher dB is cleaner."] if by_impact else []
    blocks: tuple[Block, ...] = (Table(tuple(columns), tuple(map(row, report.changed)), _MOST_ROWS), *remarks(key))
    return Section("ranges", f"Changed ranges, by {report.ranked_by}", blocks, "simulated" if by_impact else "")


def calibration_outline(result: Calibration) -> Outline:
    headline = (
        f"calibrated {counted(len(result.ranges), 'range')} with the {result.method} method on "
        f"{counted(result.samples, 'sample')}, under the header `{result.header}`"
    )
    return Outline(subject="", verdict=None, headline=headline, sections=filled(notes_section(result.notes)))


def conversion_outline(result: Conversion) -> Outline:
    headline = (
        f"converted to a Q/DQ model of opset {result.opset} that rounds "
        f"{counted(len(result.rounded), 'tensor')} and runs {percent(result.int8_share)} of the work in "
        f"INT8. Its agreement with the simulation, in onnxruntime, is "
        f"{phrases.decibels(result.agreement_sqnr_db)}"
    )
    return Outline(subject="", verdict=None, headline=headline, sections=filled(notes_section(result.notes)))
