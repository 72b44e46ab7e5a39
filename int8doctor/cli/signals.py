"""Ctrl-C and requests to stop."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_TIDYING_SECONDS = 1.0
"""`timeout` and CI runners signal both the process and its group, and the second must not stop the clean-up."""


@contextmanager
def stopping_tidily() -> Iterator[None]:
    """Each of these signals unwinds the run as `KeyboardInterrupt`, so that no partial file stays."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[float] = []

    def stop(number: int, frame: object) -> None:
        if not received or time.monotonic() - received[-1] > _TIDYING_SECONDS:
            received.append(time.monotonic())
            raise KeyboardInterrupt

    before = {n: signal.signal(n, stop) for n in _STOPS if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    # An interrupt that lands in a finalizer is printed and lost, and one in a native import changes its type.
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if received else report(lost)
    try:
        yield
    except Exception:
        if not received:
            raise
    finally:
        sys.unraisablehook = report
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt
