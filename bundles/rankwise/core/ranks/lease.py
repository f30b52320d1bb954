"""One live job per output folder, on file systems with or without locks.

The holder touches the file every second, which needs no agreement between the nodes' clocks. A dead job's lease is
taken over at once on the same machine, and otherwise after 20 seconds of silence. A job that was only suspended for
that long, and finds its folder taken, exits.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import LeaseCompromise, SoftFileLease, Timeout

from rankwise.errors import UserError

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 20.0


class Lease:
    def __init__(self, output_dir: Path, on_loss: Callable[[], None]) -> None:
        self.path, self.on_loss, self.released = output_dir / ".lease.lock", on_loss, False
        timing: dict = {"lease_duration": SILENCE_SECONDS, "heartbeat_interval": BEAT_SECONDS}
        self.lock = SoftFileLease(self.path, on_compromise=self._keep_or_lose, thread_local=False, **timing)

    def acquire(self) -> None:
        beats: set[float] = set()  # a second one shows that the holder lives
        deadline = time.monotonic() + SILENCE_SECONDS
        while not (holder := self.lock.owner) or len(beats) < 2:
            if not holder and time.monotonic() > deadline:
                self.lock.break_lock()  # filelock would wait for ever on the empty file that a power cut leaves
            with suppress(Timeout):
                self.lock.acquire(timeout=BEAT_SECONDS / 2)
                return
            with suppress(FileNotFoundError):  # the holder has just left
                beats.add(self.path.stat().st_mtime)
        raise UserError(
            f"output_dir {self.path.parent} is in use by process {holder.pid} on {holder.hostname.partition('?')[0]}. "
            "Wait for that job or stop it, or choose another output_dir."
        )

    def release(self) -> None:
        self.released = True
        with suppress(OSError):  # a file that cannot be deleted is taken over by the next job
            self.lock.release()

    def _keep_or_lose(self, alarm: LeaseCompromise) -> None:
        """filelock also gives up on a file that it cannot touch, as on a full disk. While it is ours, we beat on."""
        while not self.released and (holder := self.lock.owner) and holder.token == alarm.token:
            with suppress(OSError):
                os.utime(self.path)
            time.sleep(BEAT_SECONDS)
        if not self.released:
            self.on_loss()
