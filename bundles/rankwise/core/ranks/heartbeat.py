"""What working code and the watchdog tell each other: that work goes on, and that it should stop."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankwise.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
EXIT_STOPPED = 75  # EX_TEMPFAIL: try again later

beats = 0
stop_reason: str | None = None
has_unsaved_work = False  # then a stop is left to a handler, however long that takes
may_stop = True
wait: tuple[Callable[[], str], float, float] | None = None  # its explanation, start and limit


def beat() -> None:
    """Say that this rank is not hung."""
    global beats
    beats += 1


@contextmanager
def waiting(explain: Callable[[], str], most_seconds: float = math.inf) -> Iterator[None]:
    """If this outlasts `most_seconds` or the hang timeout, the watchdog ends the job with `explain()`."""
    global wait
    outer, wait = wait, (explain, time.monotonic(), most_seconds)
    try:
        yield
    finally:
        wait = outer
        beat()


def request_stop(reason: str | None) -> None:
    """Ask the job to stop at its next safe point. None withdraws the request."""
    global stop_reason
    stop_reason = reason and (stop_reason or reason)


def safe_point() -> None:
    """Beat, and stop here if asked to. For work inside `world.together`, which then stops the other ranks."""
    beat()
    if stop_reason and may_stop:
        raise Stopped(stop_reason)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For work from whose middle a run could not go on."""
    global may_stop
    outer, may_stop = may_stop, False
    try:
        yield
    finally:
        may_stop = outer
