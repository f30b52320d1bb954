"""Running commands as the parts of one check. Each has a time limit, and is recorded as it ends, however it ends."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rankwise.files import write_json

# After an interrupt, in which pytest prints the failures so far and Python prints where it was.
GRACE_SECONDS = 5


class Parts:
    """Keeps `results.json` and `log.txt` in `folder`. Threads may share it."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch, self.lock = folder, scratch, threading.Lock()
        self.results: dict[str, Any] = {"parts": {}}
        self.cancelled = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").write_text("")

    def note(self, **entries: Any) -> None:
        with self.lock:
            self.results |= entries
            write_json(self.folder / "results.json", self.results)

    def run(self, name: str, command: Sequence[str], deadline: float, result: Path | None = None) -> dict[str, Any]:
        """`deadline` is by `time.monotonic`. `result` is a JSON file that the command may write, even if it fails."""
        log, began = self.scratch / f"{name}.log", time.monotonic()
        log.touch()
        may_start = began < deadline and not self.cancelled.is_set()
        outcome = self._execute(command, log, deadline) if may_start else "not started"
        output = log.read_text(errors="replace").strip()
        record = {"outcome": outcome, "seconds": round(time.monotonic() - began, 1)}
        if result and result.exists():
            record["result"] = json.loads(result.read_text())
        if not (result and outcome == "passed"):
            record["last_line"] = output.rpartition("\n")[2].strip("= ")[:300]
        line = f"{outcome:<12}{record['seconds']:>4.0f} s  {name}"
        with self.lock, open(self.folder / "log.txt", "a") as file:
            print(f"{'#' * 8} {line}\n{output}\n", file=file)
            print(f"{line}: {last}" if (last := record.get("last_line")) else line, flush=True)
            self.results["parts"][name] = record
        self.note()
        return record

    def _execute(self, command: Sequence[str], log: Path, deadline: float) -> str:
        with open(log, "ab") as file:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )
        while process.poll() is None and time.monotonic() < deadline and not self.cancelled.is_set():
            time.sleep(0.1)
        outcome = "out of time" if process.returncode is None else "failed" if process.returncode else "passed"
        if process.returncode is None:
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            for descendant in descendants:  # some have sessions of their own
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        with suppress(ProcessLookupError):  # what a part leaves running would hold the card's memory
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return outcome
