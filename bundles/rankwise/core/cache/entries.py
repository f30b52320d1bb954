"""The store: one file an entry, of a JSON header and raw arrays, safe to share among processes without locks.

An entry is `MAGIC`, the header's length and a CRC-32 of all that follows, then the header, then each array at a
multiple of `ALIGNMENT`. Notes are small JSON values with a checksum, for what is cheap to find out again.
"""

import errno
import fcntl
import json
import mmap
import os
import struct
import time
import uuid
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.core.ranks import heartbeat
from rankwise.errors import UserError
from rankwise.files import atomic, default_folder, write_text

MAGIC = b"RANKWISE0001"
PREFIX = struct.Struct(f"<{len(MAGIC)}sQI")
ALIGNMENT = 64
ENTRY_SUFFIX = ".case"
NOTE_SUFFIX = ".note"
# Each mapping holds a file descriptor, and 1,024 is a common limit.
MOST_MAPPINGS = 128
LOCK_PATIENCE_SECONDS = 120.0
USE_PRECISION_SECONDS = 600.0

Entry = tuple[Any, list[np.ndarray]]


def _padding(position: int) -> bytes:
    return bytes(-position % ALIGNMENT)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _note_use(path: Path, status: os.stat_result) -> None:
    """Pruning goes by the time of last use, which many mounts do not keep themselves."""
    if time.time() - status.st_atime > USE_PRECISION_SECONDS:
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))


class Store:
    def __init__(self, cache_dir: str | os.PathLike | None = None) -> None:
        self.cache_dir = Path(cache_dir).expanduser().absolute() if cache_dir else default_folder()
        self.folder = self.cache_dir / f"user-{os.getuid()}"  # so that users can name the same scratch folder
        self.mappings: OrderedDict[str, tuple[tuple[int, int, int], Entry]] = OrderedDict()
        self.verified: dict[str, tuple[int, int, int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "mappings": OrderedDict()}

    def path(self, key: str, suffix: str = ENTRY_SUFFIX) -> Path:
        return self.folder / f"{key[:2]}/{key}{suffix}"

    @contextmanager
    def _writing(self, folder: Path) -> Iterator[None]:
        try:
            for level in (self.cache_dir, self.folder, folder):
                level.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some with `rankwise cache prune --max_gb N`, or set" if is_full else "Set"
            cause = "No space left to write" if is_full else error.strerror
            raise UserError(f"Cannot write to the cache {self.cache_dir}: {cause}. {remedy} cache_dir.") from None

    def announce(self) -> None:
        """Leave a mark by which the ranks that see this folder can recognise each other."""
        with self._writing(self.folder):
            if not (self.folder / "id").exists():
                write_text(self.folder / "id", uuid.uuid4().hex)
                (self.folder / "id").chmod(0o600)

    def mark(self) -> str:
        with suppress(OSError):
            return (self.folder / "id").read_text(errors="replace")
        return uuid.uuid4().hex

    def write(self, key: str, tree: Any, arrays: Sequence[np.ndarray]) -> None:
        header = json.dumps({"key": key, "tree": tree, "arrays": [[a.dtype.str, a.shape] for a in arrays]}).encode()
        parts: list[Any] = [header, _padding(PREFIX.size + len(header))]
        for array in arrays:
            parts += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, _padding(array.nbytes)]
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        # Not durable, since the checksum tells what a crash has cut.
        with self._writing(self.path(key).parent), atomic(self.path(key), private=True, durable=False) as file:
            file.writelines([PREFIX.pack(MAGIC, len(header), checksum), *parts])
        with suppress(OSError):
            self.verified[key] = _identity(self.path(key).stat())

    def is_sound(self, key: str) -> bool:
        """Whether the entry is there and whole. It is read through once, and again whenever the file changes."""
        try:
            if self.verified.get(key) == _identity(status := self.path(key).stat()):
                _note_use(self.path(key), status)
                return True
            with open(self.path(key), "rb") as file:
                status = os.fstat(file.fileno())
                magic, length, expected = PREFIX.unpack(file.read(PREFIX.size))
                header = file.read(min(length, status.st_size))
                checksum = zlib.crc32(header)
                while chunk := file.read(2**20):
                    checksum = zlib.crc32(chunk, checksum)
            if (magic, checksum) != (MAGIC, expected) or json.loads(header)["key"] != key:
                return False
        except (OSError, ValueError, struct.error):
            return False
        _note_use(self.path(key), status)
        self.verified[key] = _identity(status)
        return True

    def read(self, key: str) -> Entry | None:
        """The entry's tree and read-only views of its arrays, or None if it is absent or damaged."""
        if not self.is_sound(key):
            return None
        if key not in self.mappings or self.mappings[key][0] != self.verified[key]:
            try:
                self.mappings[key] = self.verified[key], self._map(key)
            except FileNotFoundError:  # pruned just now
                return None
        self.mappings.move_to_end(key)
        if len(self.mappings) > MOST_MAPPINGS:
            self.mappings.popitem(last=False)
        return self.mappings[key][1]

    def _map(self, key: str) -> Entry:
        with open(self.path(key), "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)  # read-ahead would fetch a whole volume for one patch; see `prefetch`
        position = PREFIX.size + PREFIX.unpack_from(mapping)[1]
        header = json.loads(mapping[PREFIX.size : position])
        arrays = []
        for dtype, shape in header["arrays"]:
            position += len(_padding(position))
            arrays.append(np.ndarray(shape, dtype, mapping, position))
            position += arrays[-1].nbytes
        return header["tree"], arrays

    @contextmanager
    def building(self, key: str) -> Iterator[None]:
        """Wait a while for another process that is building this entry. Without locks, both build the same bytes."""
        path = self.path(key, ".lock")
        with self._writing(path.parent):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
            with suppress(OSError):
                while time.monotonic() < deadline and not heartbeat.stop_reason:
                    with suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.02)
            yield
        finally:
            path.unlink(missing_ok=True)
            os.close(descriptor)

    def read_note(self, key: str) -> Any:
        with suppress(OSError, ValueError), open(path := self.path(key, NOTE_SUFFIX), "rb") as file:
            checksum, _, text = file.read().partition(b" ")
            if int(checksum) == zlib.crc32(text):
                _note_use(path, os.fstat(file.fileno()))
                return json.loads(text)
        return None

    def write_note(self, key: str, value: Any) -> None:
        text = json.dumps(value).encode()
        path = self.path(key, NOTE_SUFFIX)
        with self._writing(path.parent), suppress(OSError), atomic(path, private=True, durable=False) as file:
            file.write(b"%d %s" % (zlib.crc32(text), text))


def prefetch(array: np.ndarray, spans: Sequence[tuple[int, int]] | None = None) -> None:
    """Have the kernel read a mapped array in few requests, or only its `spans`: each a first byte and a length."""
    if not isinstance(mapping := array.base, mmap.mmap) or array.size == 0:
        return
    origin = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    for first, length in [(0, array.nbytes)] if spans is None else spans:
        for offset in range(origin + first, stop := origin + first + length, 2**20):  # the kernel caps one request
            skew = offset % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_WILLNEED, offset - skew, min(2**20, stop - offset) + skew)
