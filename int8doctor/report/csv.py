"""The main table of a report as CSV, with figures in full."""

from collections.abc import Sequence

import pandas as pd
from msgspec import Struct, structs

from int8doctor.records.comparison import Layer
from int8doctor.records.repair import DiffReport, FixReport, RangeChange, RangeDifference
from int8doctor.report.json import AnyReport
from int8doctor.report.text import visible

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(report: AnyReport) -> str:
    if isinstance(report, DiffReport):
        table = _frame(RangeDifference, report.changed)
    elif isinstance(report, FixReport):
        table = _frame(RangeChange, report.ranges)
    else:
        comparison = report.comparison
        table = _frame(Layer, comparison.layers if comparison else ())
        causes = {_cell(s.layer): s.cause for s in reversed(comparison.suspects)} if comparison else {}
        table["cause"] = table["name"].map(causes)
    return table.to_csv(index=False, lineterminator="\n")


def _frame(kind: type[Struct], records: Sequence[Struct]) -> pd.DataFrame:
    rows = [[_cell(value) for value in structs.astuple(record)] for record in records]
    return pd.DataFrame(rows, columns=list(kind.__struct_fields__))


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    text = visible(value)
    # A spreadsheet would run such a name as a formula.
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
