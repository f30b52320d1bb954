"""A command replaces only a file that it can prove it wrote, and that nobody has changed since.

Anything else is refused before the work starts, or moved aside with a message. The proof is a receipt with the file's
digest, `.rankwise/<name>.sha256` beside it. Each file has its own, so ranks need no lock.
"""

import hashlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.files import atomic, json_bytes, sha256

logger = logging.getLogger(__name__)

RECEIPTS = ".rankwise"
# In a receipt: the file was in a run's folder before that had any, so it is set aside out of sight.
INHERITED = "inherited"


def _receipt_path(path: Path) -> Path:
    return path.parent / RECEIPTS / f"{path.name}.sha256"  # so that a search for the file finds only the file


def receipt(path: Path) -> list[str]:
    """The digests that the file may have. Empty if no command has written it."""
    try:
        return _receipt_path(path).read_text("latin1").split()
    except (FileNotFoundError, NotADirectoryError):
        return []


def sign(path: Path, *words: str) -> None:
    _receipt_path(path).parent.mkdir(exist_ok=True)
    with atomic(_receipt_path(path), durable=False) as file:  # one that is lost only gets its file set aside
        file.write(" ".join(words).encode())


def _digest(path: Path) -> str:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is in the way, and is no plain file. Move it, or choose another output.")
    return sha256(path) if os.access(path, os.R_OK) else "unreadable"


def is_ours(path: Path) -> bool:
    return _digest(path) in receipt(path)


def refuse_foreign(path: Path, kind: str, is_of_kind: Callable[[Path], bool], option: str) -> None:
    """For before the work starts. A file of the right kind, changed or without a receipt, will be set aside."""
    if path.exists() and not (is_ours(path) or is_of_kind(path)):
        raise UserError(f"{path} exists and is no {kind}. Choose another {option}.")


def set_aside(paths: Sequence[Path], inside: str = "") -> Path:
    """Move files of one folder to a `before_<time>/` in it that has none of their names, and return that."""
    name = time.strftime("before_%Y%m%d_%H%M%S")
    folders = (paths[0].parent / inside / (f"{name}_{count}" if count else name) for count in itertools.count())
    folder = next(one for one in folders if not any(os.path.lexists(one / path.name) for path in paths))
    folder.mkdir(exist_ok=True)
    for path in paths:
        path.rename(folder / path.name)
    return folder


def _make_way(path: Path, coming: str = "") -> list[str]:
    """Set the file aside unless losing it loses nothing. Return the digest of what is still there."""
    if not os.path.lexists(path):
        return []
    if (present := _digest(path)) in (coming, *(words := receipt(path))):
        return [present]
    folder = set_aside([path], RECEIPTS if INHERITED in words else "")
    if INHERITED not in words:
        level = max(logging.WARNING, logger.getEffectiveLevel())  # any rank must be heard
        logger.log(level, "%s was changed, or is not known to be rankwise's. It is kept in %s.", path, folder)
    return []


def write(path: Path, content: bytes | memoryview, durable: bool = True, private: bool = False) -> None:
    """The receipt comes first, and covers the old content and the new, so it holds after a kill at any moment."""
    digest = hashlib.sha256(content).hexdigest()
    sign(path, digest, *_make_way(path, digest))
    with atomic(path, private=private, durable=durable) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write(path, json_bytes(value))


def write_in_place(path: Path, content: bytes) -> None:
    """For a full disk: a few bytes over a file of ours, in the blocks that it and its receipt already have."""
    if is_ours(path):
        with open(_receipt_path(path), "a") as file:
            file.write(f" {hashlib.sha256(content).hexdigest()}")
        with open(path, "r+b") as target:
            target.write(content)
            target.truncate()


def remove(path: Path) -> None:
    if _make_way(path):
        path.unlink()
