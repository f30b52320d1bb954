"""Leaving no half-written files, however a command ends."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.files import PARTIAL_SUFFIX, remove_partial_files

ABANDONED_SECONDS = 3600


@contextmanager
def tidied(tidy: Callable[[], None]) -> Iterator[None]:
    """Call `tidy` before the block, for an earlier run that was killed, and when the block or the process ends."""
    owner = os.getpid()

    def end(number: int, frame: Any) -> None:
        """An exception would be lost if it came in the midst of a fork."""
        try:
            if os.getpid() == owner:
                for worker in multiprocessing.active_children():
                    worker.kill()
                    worker.join()
                tidy()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    endings = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    tidy()
    for number in taken:
        signal.signal(number, end)
    try:
        yield
    finally:
        tidy()
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def write(path: Path, content: bytes | memoryview) -> None:
    """`owned.write` for a large file, in a folder where others may be writing theirs."""
    for other in path.parent.glob(f".*{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > ABANDONED_SECONDS:
                other.unlink()

    def tidy() -> None:
        remove_partial_files(path.parent, path.name)
        remove_partial_files(path.parent / owned.RECEIPTS, f"{path.name}.sha256")

    with tidied(tidy):
        owned.write(path, content)
