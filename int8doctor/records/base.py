from collections.abc import Callable

import msgspec

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and the steps in all."""


class Record(msgspec.Struct, frozen=True):
    """An immutable result. Subclasses pass `kw_only=True` where they have many fields."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller who wants none."""
