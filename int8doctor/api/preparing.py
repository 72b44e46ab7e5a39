"""What `fix`, `calibrate`, `convert` and `diff` all begin with."""

from collections.abc import Iterable
from pathlib import Path

from int8doctor.config import Settings
from int8doctor.errors import InputError
from int8doctor.evaluate.evaluator import Bench, samples_for
from int8doctor.files import refuse_overwrite
from int8doctor.quant.loaded import load_model
from int8doctor.records.progress import Progress
from int8doctor.records.scales import ScaleTable


def prepare(model: Path, table: ScaleTable | None, settings: Settings, progress: Progress) -> Bench:
    subject = load_model(model, table, settings)
    return Bench(subject, samples_for(subject, settings), settings, progress)


def require_data(settings: Settings, command: str) -> None:
    if settings.data is None:
        raise InputError(f"`{command}` needs real samples; add --data")


def require_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file; give a folder")


def protect_inputs(outputs: Iterable[Path], inputs: Iterable[Path | None], settings: Settings) -> None:
    refuse_overwrite(list(outputs), [*filter(None, inputs), *settings.input_files().values()])


def sample_notes(bench: Bench) -> list[str]:
    return [f"Samples: {problem.message}; {problem.help}." for problem in bench.samples.problems()]
