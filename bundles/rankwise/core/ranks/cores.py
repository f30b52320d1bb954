"""Whether this process gets the cores that it asks for."""

import os
from contextlib import suppress

# For each thread: the seconds that it has run, and that it was ready to run while the kernel ran something else.
Threads = dict[str, tuple[float, float]]

# A thread that only passes messages on waits at every wake-up, without holding anything up.
BUSY_SHARE = 0.25


def read_threads() -> Threads:
    """Empty where the kernel does not tell."""
    threads = {}
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError, ValueError), open(f"/proc/self/task/{thread}/schedstat", "rb") as file:
                ran, waited, _ = file.read().split()
                threads[thread] = int(ran) / 1e9, int(waited) / 1e9
    return threads


def seconds_without_a_core(before: Threads, after: Threads) -> float:
    """The longest wait among the busy threads. Torch's threads meet after each operation, so one delays them all."""
    spent = [
        (ran - before.get(thread, (0, 0))[0], waited - before.get(thread, (0, 0))[1])
        for thread, (ran, waited) in after.items()
    ]
    busiest = max((ran for ran, _ in spent), default=0.0)
    return max((waited for ran, waited in spent if ran >= BUSY_SHARE * busiest), default=0.0)
