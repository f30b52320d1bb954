"""One writer for the log: rank 0."""

import logging
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tqdm import tqdm

from rankwise.core.ranks import world

logger = logging.getLogger("rankwise")
FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stdout)
            sys.stdout.flush()
        except (OSError, ValueError):
            pass  # the terminal went with the launcher; the file still gets the line


class _File(logging.FileHandler):
    """On a full disk, the job's own error says so once, in place of a traceback for each line."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def to_console(cleanup: ExitStack) -> None:
    """Print rank 0's messages, unless a logging file or a host application has made other arrangements."""
    cleanup.callback(logger.setLevel, logger.level)
    if not world.current().is_leader:
        logger.setLevel(logging.ERROR)
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        _add(_Console(), cleanup)


def to_file(path: Path, cleanup: ExitStack) -> None:
    _add(_File(path, encoding="utf-8", errors="backslashreplace", delay=True), cleanup)


def _add(handler: logging.Handler, cleanup: ExitStack) -> None:
    handler.setFormatter(FORMAT)
    logger.addHandler(handler)
    cleanup.callback(handler.close)
    cleanup.callback(logger.removeHandler, handler)
