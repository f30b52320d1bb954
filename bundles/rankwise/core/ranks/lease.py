"""One live job per output folder, on file systems with or without locks.

A job holds the folder by creating the next numbered file in `.lease/` exclusively, and by rewriting it every second.
A holder is dead when its process is gone, or, seen from another node, when its file stops changing. No clocks are
compared, since those of two nodes differ.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from rankwise.errors import UserError

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 20.0


def _machine() -> str:
    """Names the space in which a process id means something: containers on one host may share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Lease:
    def __init__(self, output_dir: Path, on_loss: Callable[[], None]) -> None:
        self.folder = output_dir / ".lease"
        self.on_loss = on_loss
        self.number = -1
        self.token = uuid.uuid4().hex
        self.released = threading.Event()
        self.thread = threading.Thread(target=self._keep, name="lease", daemon=True)

    def acquire(self) -> None:
        while True:
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError, FileNotFoundError):  # another job got there first, or has just left
                newest = max(self._numbers(), default=-1)
                if newest >= 0:
                    self._refuse_if_alive(self.folder / str(newest))
                (self.folder / str(newest + 1)).touch(exist_ok=False)
                break
        self.number = newest + 1
        self._write(0)
        self.thread.start()

    def release(self) -> None:
        if self.number >= 0 and not self.released.is_set():
            self.released.set()
            self.thread.join()
            with suppress(OSError):
                for number in sorted(self._numbers()):
                    if number <= self.number:
                        (self.folder / str(number)).unlink()
                self.folder.rmdir()

    def _numbers(self) -> list[int]:
        return [int(name) for name in os.listdir(self.folder) if name.isdigit()]

    def _refuse_if_alive(self, path: Path) -> None:
        first, deadline = path.read_bytes(), time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            now = path.read_bytes()
            with suppress(ValueError):  # empty or half written
                holder = json.loads(now)
                if holder["machine"] == _machine() and not _is_running(holder["pid"]):
                    return
                if now != first:
                    break
            time.sleep(BEAT_SECONDS / 5)
        else:
            return
        raise UserError(
            f"output_dir {self.folder.parent} is in use by process {holder['pid']} on "
            f"{holder['machine'].split()[0]}. Wait for that job or stop it, or choose another output_dir."
        )

    def _write(self, beat: int) -> None:
        # In place and of one length, so that a beat needs no free space and NFS shows it once the file is closed.
        count = f"{beat:012d}"
        with open(self.folder / str(self.number), "r+") as file:
            file.write(json.dumps({"machine": _machine(), "pid": os.getpid(), "token": self.token, "beat": count}))

    def _keep(self) -> None:
        beat = 0
        while not self.released.wait(BEAT_SECONDS):
            beat += 1
            with suppress(OSError):  # a passing fault of the file system is no reason to end a run
                if self._is_taken():
                    self.released.set()
                    self.on_loss()
                    return
                self._write(beat)

    def _is_taken(self) -> bool:
        """Whether another job holds the folder, or has held it and left, while this one was suspended."""
        try:
            holder = json.loads((self.folder / str(self.number)).read_bytes())
        except (FileNotFoundError, ValueError):
            return True
        return holder["token"] != self.token or max(self._numbers()) > self.number
