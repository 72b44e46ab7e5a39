"""Printing what `export-inputs` prepared. Commands are never wrapped, so that they can be pasted."""

from pathlib import Path

from int8doctor.api.export_inputs import INPUTS, LOG, OUTPUTS, SCRIPT
from int8doctor.cli.streams import say
from int8doctor.records.device import DeviceJob
from int8doctor.wording import counted


def print_job(job: DeviceJob, out: Path) -> None:
    with_model = f", put {job.model} and any external weights in it," if job.model else ""
    lines = [
        f"Wrote {counted(job.samples, 'sample')} to {out / INPUTS}.",
        *job.notes,
        "",
        f"1. Copy {out} to the device{with_model} and run `sh {SCRIPT}` there. That runs:",
        "",
        *job.on_device,
        "",
        f"2. Copy {OUTPUTS} and {LOG} back into {out}, and run:",
        "",
        job.afterwards,
    ]
    # A tensor's name could otherwise steer the terminal. The script holds the exact text.
    say("\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines))
