"""Writing files that are whole or absent."""

import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is complete. If `durable`, that outlasts a power cut."""
    temporary = path.with_name(f".{os.fsencode(path.name)[-40:].hex()}{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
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


def remove_partial_files(folder: Path, of: str = "") -> None:
    """Clear what a killed writer left of the file `of`, or of all in a folder that nobody else is writing."""
    for path in folder.glob(f".{os.fsencode(of)[-40:].hex() or '*'}{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def json_bytes(value: Any, indent: int = 2) -> bytes:
    return (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").encode(errors="surrogateescape")


def write_json(path: Path, value: Any, indent: int = 2) -> None:
    with atomic(path) as file:
        file.write(json_bytes(value, indent))


def default_folder() -> Path:
    """Of the cache."""
    if chosen := os.environ.get("RANKWISE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankwise"


def size_text(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.1f} MiB"


def sha256(path: Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**18):
            content.update(block)
    return content.hexdigest()


def serialise(value: Any) -> memoryview:
    """As `torch.save` would write it. In memory, since torch's writer hides a full disk behind a RuntimeError."""
    import torch  # commands that save no tensors start without it

    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()
