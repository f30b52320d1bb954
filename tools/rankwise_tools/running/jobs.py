"""A queue of jobs over slots."""

import math
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.core.ranks.heartbeat import EXIT_STOPPED, STOP_SIGNALS
from rankwise_tools.running.launch import on_stop_signals
from rankwise_tools.running.slots import Slot

PROGRESS_SECONDS = 60.0


def start(command: Sequence[str], slot: Slot, log: Path) -> subprocess.Popen:
    """Run `command` as each of the slot's ranks. Closing the result's `stdin` stops it."""
    tether = [sys.executable, "-m", "rankwise_tools.running.tether", str(slot.ranks), ",".join(map(str, slot.cores))]
    with open(log, "ab") as file:
        return subprocess.Popen(
            [*tether, *command], stdin=subprocess.PIPE, stdout=file, stderr=file, env=os.environ | slot.environment()
        )


def finish(processes: Sequence[subprocess.Popen]) -> None:
    """Stop those that still run, and wait for all."""
    for process in processes:
        if process.stdin:
            process.stdin.close()
    for process in processes:
        process.wait()


def last_words(log: Path) -> str:
    """A log's last line, or the whole of the error message that it ends with."""
    with open(log, "rb") as file:
        file.seek(max(log.stat().st_size - 2**14, 0))
        text = file.read().decode(errors="replace").rpartition(Job.SEPARATOR)[2].strip()
    _, found, message = text.rpartition("rankwise: error: ")
    return message if found else text.rpartition("\n")[2]


@dataclass
class Job:
    """The next of `commands` is asked for only when the one before it has succeeded."""

    name: str
    commands: Iterator[Sequence[str]]
    log: Path
    state: str = "waiting"  # then running; then finished, stopped or failed

    SEPARATOR = "\n=== rankwise ===\n"


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


class Queue:
    """A job that fails frees its slot for the next. A stop signal, or the monotonic `deadline`, stops all."""

    def __init__(self, slots: Sequence[Slot], deadline: float = math.inf) -> None:
        self.slots = slots
        self.deadline = deadline
        self.running: dict[int, tuple[Job, subprocess.Popen]] = {}

    @property
    def is_stopping(self) -> bool:
        return time.monotonic() >= self.deadline

    def run(self, jobs: Sequence[Job]) -> None:
        waiting, shown = deque(jobs), time.monotonic()
        with on_stop_signals(lambda _: setattr(self, "deadline", 0)):
            try:
                while (self.running or waiting) and not self.is_stopping:
                    for place, slot in enumerate(self.slots):
                        self._look_at(place)
                        if waiting and place not in self.running and not self.is_stopping:
                            _say(f"{waiting[0].name} starts on {slot}. Its log is {waiting[0].log}.")
                            self._advance(place, waiting.popleft())
                    if time.monotonic() - shown > PROGRESS_SECONDS:
                        shown = time.monotonic()
                        for job, _ in self.running.values():
                            print(f"{job.name}: {last_words(job.log) or 'starting'}", flush=True)
                    time.sleep(0.1)
            finally:
                self.deadline = 0
                finish([process for _, process in self.running.values()])
        for place in list(self.running):
            self._look_at(place)

    def _advance(self, place: int, job: Job) -> None:
        command = next(job.commands, None)
        if command is None or self.is_stopping:
            self._end(job, "stopped" if command else "finished")
            return
        job.state = "running"
        job.log.parent.mkdir(parents=True, exist_ok=True)
        with open(job.log, "a") as log:
            log.write(Job.SEPARATOR)
        self.running[place] = job, start(command, self.slots[place], job.log)

    def _look_at(self, place: int) -> None:
        if place not in self.running or self.running[place][1].poll() is None:
            return
        job, process = self.running.pop(place)
        finish([process])
        if process.returncode == 0:
            self._advance(place, job)
        elif process.returncode == EXIT_STOPPED or -process.returncode in STOP_SIGNALS:
            self._end(job, "stopped")
        else:
            self._end(job, "failed")

    @staticmethod
    def _end(job: Job, state: str) -> None:
        job.state = state
        _say(f"{job.name} {state}" + (f": {last_words(job.log)}" if state == "failed" else "."))
