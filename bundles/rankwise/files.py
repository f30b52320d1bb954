"""Reading text as people save it, and writing files that are whole or absent."""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import chardet

from rankwise.errors import UserError
from rankwise.limits import MOST_JSON_DEPTH

PARTIAL_SUFFIX = ".partial"
# Given more to choose from, chardet takes short Western files for Baltic or Cyrillic.
ENCODINGS = (
    "ascii",
    "cp1252",
    "gb18030",
    *(f"utf-{form}" for form in ("8", "8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be")),
)

logger = logging.getLogger(__name__)


@contextmanager
def atomic(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is complete. If `durable`, that outlasts a power cut."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException as error:
        temporary.unlink(missing_ok=True)
        if isinstance(error, OSError):
            error.filename = str(path)
        raise
    if durable:
        with suppress(OSError):  # some network file systems cannot sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def remove_partial_files(folder: Path) -> None:
    """Clear what a killed writer left. Only for a folder that nobody else is writing."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def json_bytes(value: Any, indent: int = 2) -> bytes:
    return (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").encode(errors="surrogateescape")


def write_json(path: Path, value: Any, indent: int = 2) -> None:
    with atomic(path) as file:
        file.write(json_bytes(value, indent))


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, Windows-1252, or GBK."""
    refusal = f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 (in Excel, as CSV UTF-8)."
    try:
        raw = path.read_bytes().rstrip(b"\x1a")
        encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=ENCODINGS)["encoding"]
        text = raw.decode(str(encoding))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except (UnicodeError, LookupError) as error:
        raise UserError(refusal) from error
    if not str(encoding).lower().startswith(("utf", "ascii")):  # nothing in a file says which code page it is in
        line = next((line for line in text.splitlines() if not line.isascii()), "")
        logger.warning("%s is read as %s, as in %r. If that is garbled, save it as UTF-8.", path, encoding, line[:200])
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    for key, value in pairs if len(content) < len(pairs) else ():
        if content[key] != value and not re.match(r"[_#/]*(comment|note|desc|$)", key):
            raise ValueError(f"the key {key!r} has two values")
    return content


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
        level = [content]
        for _ in range(MOST_JSON_DEPTH):  # what the parser can still take would overflow those who walk the result
            level = [v for x in level if isinstance(x, dict | list) for v in (x.values() if isinstance(x, dict) else x)]
        if level:
            raise RecursionError
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        hint = " Write paths with / or with doubled backslashes." if "escape" in error.msg else ""
        raise UserError(f"{path} is not valid JSON: {error.msg} at {where}. Correct it there.{hint}") from error
    except RecursionError:
        raise UserError(f"{path} is nested over {MOST_JSON_DEPTH} levels deep. Flatten it, or move it away.") from None
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}. Correct it.") from error
    return content


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"


def sha256(path: Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**18):
            content.update(block)
    return content.hexdigest()
