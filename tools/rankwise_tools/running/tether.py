"""The process that runs one command in a slot: `python -m rankwise_tools.running.tether RANKS CORES COMMAND...`.

Its input is a pipe from the queue, so that the job saves and stops even if the queue is killed outright.
"""

import fcntl
import os
import signal
import sys
import threading
import time

from rankwise_tools.running.launch import run_ranks

# How long the ranks of a killed queue may take to save.
PATIENCE_SECONDS = 60.0


def _stop_with_the_queue() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_for_earlier_ranks() -> None:
    """Ranks inherit the log as their output, and with it this lock, which therefore lasts until the last has gone."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(1, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)
        except OSError:  # a file system without locks; the run's own lease still keeps two jobs apart
            return


def main(ranks: str, cores: str, *command: str) -> int:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cores.split(",")))
    threading.Thread(target=_stop_with_the_queue, daemon=True).start()
    _wait_for_earlier_ranks()
    return run_ranks(command, int(ranks))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
