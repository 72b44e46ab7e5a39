"""Printing results and progress, and writing the reports that were asked for."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from rich.console import Console

from int8doctor.api.render import anonymized
from int8doctor.config import Settings
from int8doctor.errors import InputError
from int8doctor.files import refuse_overwrite, write_output
from int8doctor.records.progress import Progress, no_progress
from int8doctor.records.repair import Calibration, Conversion
from int8doctor.report.formats import Format, render
from int8doctor.report.json import AnyReport
from int8doctor.report.terminal import print_result

_STANDARD_OUTPUT = Path("-")


def _destinations(settings: Settings) -> dict[Format, Path]:
    return {format: path for format in get_args(Format) if (path := getattr(settings, format))}


def check_destinations(settings: Settings, inputs: Iterable[Path | None]) -> None:
    """Before the work starts, so that a slip costs no time."""
    paths = list(_destinations(settings).values())
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("two reports are to go to the same place; give each its own path")
    for path in paths:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder; give a file name")
    refuse_overwrite(paths, [*filter(None, inputs), *settings.input_files().values()])


def show(result: AnyReport | Calibration | Conversion) -> None:
    print_result(result, Console())


def deliver(report: AnyReport, settings: Settings) -> None:
    """A report on standard output takes the terminal report's place."""
    report = anonymized(report) if settings.anonymize else report
    texts = {path: render(report, format) for format, path in _destinations(settings).items()}
    piped = texts.pop(_STANDARD_OUTPUT, None)
    for path, text in texts.items():
        write_output(path, text)
    if piped is None:
        show(report)
    else:
        sys.stdout.buffer.write(piped.encode())
        sys.stdout.flush()


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, and only for a terminal."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Reading the files", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)
