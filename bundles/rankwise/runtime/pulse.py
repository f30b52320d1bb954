"""What working code and the watchdog tell each other: that work goes on, and that it should stop."""

import signal

from rankwise.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
EXIT_STOPPED = 75  # EX_TEMPFAIL: try again later

beats = 0
stop_reason: str | None = None


def beat() -> None:
    """Say that this rank is not hung."""
    global beats
    beats += 1


def request_stop(reason: str | None) -> None:
    """Ask the job to stop at its next safe point. None withdraws the request."""
    global stop_reason
    stop_reason = reason and (stop_reason or reason)


def safe_point() -> None:
    """Beat, and stop here if asked to. For work inside `world.together`, which then stops the other ranks."""
    beat()
    if stop_reason:
        raise Stopped(stop_reason)
