"""The command line. Only this package prints or exits."""

import re
from typing import Any

import click

from int8doctor.cli.commands import COMMANDS
from int8doctor.cli.streams import tell
from int8doctor.errors import Int8DoctorError
from int8doctor.version import __version__

_COULD_NOT_FINISH = 2
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            code = super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            code = _complain("interrupted")
        except Int8DoctorError as error:
            code = _complain(str(error))
        except MemoryError:
            code = _complain("out of memory; try a smaller --shape, or --static")
        except Exception as error:  # exit code 1 would read as a failed gate
            code = _complain(f"unexpected {type(error).__name__}: {error}; {_next_step(error)}")
        ctx.exit(code or 0)


def _next_step(error: Exception) -> str:
    if type(error).__module__.startswith("onnx"):
        return "check the model with `onnx.checker`, and report this as a bug if it is valid"
    return "please report this as a bug"


def _complain(message: str) -> int:
    tell(f"error: {_CONTROL_CHARACTERS.sub(' ', message)}")
    return _COULD_NOT_FINISH


@click.group(cls=_Program, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="int8doctor")
def main() -> None:
    """Find out why a TensorRT INT8 model lost accuracy, and get it back.

    Start with `int8doctor demo`, then `int8doctor inspect model.onnx calibration.cache`.
    """
