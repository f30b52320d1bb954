"""Cache keys: digests of files, of transforms with their arguments and code, and of the versions behind them.

Code counts as it is when the dataset is built. A transform whose state cannot be read, such as one with a lock, is
cached for one run only, with a warning.
"""

import functools
import hashlib
import json
import os
import re
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankwise.core.cache.entries import MAGIC, Store
from rankwise.errors import UserError
from rankwise.filenames import companions
from rankwise.files import sha256

LIBRARIES = ("monai", "torch", "numpy", "scipy", "nibabel")
# A file changed twice within its file system's clock tick would look unchanged.
SETTLED_SECONDS = 2.0


class NoFingerprint(TypeError):
    """Some part of a transform has state that cannot be seen from Python."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


@functools.cache
def of_package(module_name: str = "rankwise.core.cache.codec") -> str:
    """Stands for the code of one of our modules, and of the libraries behind it."""
    versions = [str(__import__(name).__version__).partition("+")[0] for name in LIBRARIES]
    return digest(MAGIC.decode(), versions, own_code(module_name))


def of_file(path: Path, store: Store | None) -> str:
    """The digest of a file's content, remembered for as long as the file is untouched."""
    status = path.stat()
    key = digest(os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    if store and (known := store.read_note(key)):
        return str(known)
    content = sha256(path)
    if store and time.time() - status.st_ctime > SETTLED_SECONDS:
        store.write_note(key, content)
    return content


def of_item(item: Any, transforms: str, store: Store | None, read: bool = True) -> tuple[str, list[str]]:
    """An item's key, in which files count by name and content but not by place, and the paths of those files.

    Unless they are `read`, files count by size and time of change, which serves only to notice one during a run.
    """
    paths: list[str] = []

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return [[str(key), walk(value[key])] for key in sorted(value, key=str)]
        if isinstance(value, list | tuple):
            return [walk(inner) for inner in value]
        if isinstance(value, str | os.PathLike) and _names_a_file(path := os.path.expanduser(value)):
            paths.append(os.fspath(value))
            return [
                Path(path).name,
                [of_file(part, store) if read else _status(part) for part in companions(Path(path))],
            ]
        return description(value)

    return digest(transforms, walk(item)), paths


def changed(paths: Sequence[str]) -> UserError:
    return UserError(f"{' or '.join(paths)} changed while the job was running. Start it again.")


def _status(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _names_a_file(text: str) -> bool:
    """A bare word, such as a case's name, is not taken for a folder that happens to be called so."""
    return os.path.isfile(text) or (os.sep in text and os.path.isdir(text))


def of_transforms(transforms: Any) -> str:
    return digest(of_package(), description(transforms))


def description(value: Any) -> Any:
    """JSON that differs whenever the behaviour of `value` may."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    from rankwise.core.cache.describer import Describer  # it takes the digests of files from here

    try:
        return Describer()(value)
    except NoFingerprint:
        raise
    except Exception as error:  # looking into an arbitrary object runs its code
        raise NoFingerprint(f"reading it raised {type(error).__name__}") from error


@functools.cache
def is_library(top: str, file: str) -> bool:
    """Whether a top-level module or package is Python's or an installed one, and not the user's own."""
    if top in (*LIBRARIES, "ignite") or not file or re.search(r"(site|dist)-packages", file):
        return True
    folder = Path(file.removesuffix("__init__.py")).parent  # as `pip install --target` fills it
    return file.startswith(sysconfig.get_path("stdlib")) or any(folder.glob(f"{top}-*.dist-info"))


def own_code(module_name: str) -> str:
    """A module of this package with all of it that it imports, so that an upgrade leaves no stale entry in use."""
    root, names, sources = Path(__file__).parents[3], [module_name], []
    for name in names:
        if (file := root / f"{name.replace('.', '/')}.py").is_file():
            sources.append(source := file.read_text("utf-8"))
            for home, members in re.findall(r"from (rankwise[\w.]*) import (\([^)]*|.*)", source):
                inner = [home, *(f"{home}.{member}" for member in re.findall(r"\w+", members))]
                names += [one for one in inner if one not in names]
    return digest(sources)
