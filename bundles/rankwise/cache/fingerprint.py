"""Cache keys: digests of files, of transforms with their arguments and code, and of the versions behind them."""

import enum
import functools
import hashlib
import json
import logging
import os
import re
import sys
import sysconfig
import time
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankwise.cache.store import MAGIC, Store
from rankwise.datalist.images import companions

LIBRARIES = ("monai", "torch", "numpy", "scipy", "nibabel")
# The parts of this package that decide what an entry holds.
OWN_SOURCES = ("datalist/images.py", "datalist/survey.py", "plan/labels.py", "cache/codec.py")
OWN_SOURCES += ("transforms/preprocess.py", "transforms/resample.py")
# A file changed twice within its file system's clock tick would look unchanged.
SETTLED_SECONDS = 2.0


class NoFingerprint(TypeError):
    """Some part of a transform has state that cannot be seen from Python."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


@functools.cache
def of_package() -> str:
    root = Path(__file__).parent.parent
    versions = [str(__import__(name).__version__).partition("+")[0] for name in LIBRARIES]
    return digest(MAGIC.decode(), versions, [(root / name).read_text("utf-8") for name in OWN_SOURCES])


def of_file(path: Path, store: Store | None) -> str:
    """The digest of a file's content, remembered for as long as the file is untouched."""
    status = path.stat()
    key = digest(os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    if store and (known := store.read_note(key)):
        return str(known)
    with open(path, "rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    if store and time.time() - status.st_ctime > SETTLED_SECONDS:
        store.write_note(key, content)
    return content


def of_item(item: Any, transforms: str, store: Store | None) -> tuple[str, list[str]]:
    """An item's key, in which files count by name and content but not by place, and the paths of those files."""
    paths: list[str] = []

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return [[str(key), walk(value[key])] for key in sorted(value, key=str)]
        if isinstance(value, list | tuple):
            return [walk(inner) for inner in value]
        if isinstance(value, str | os.PathLike) and _names_a_file(os.fspath(value)):
            paths.append(os.fspath(value))
            return [Path(value).name, [of_file(part, store) for part in companions(Path(value))]]
        return _Describer()(value)

    return digest(transforms, walk(item)), paths


def _names_a_file(text: str) -> bool:
    """A bare word, such as a case's name, is not taken for a folder that happens to be called so."""
    return os.path.isfile(text) or (os.sep in text and os.path.isdir(text))


def of_transforms(transforms: Any) -> str:
    try:
        return digest(of_package(), _Describer()(transforms))
    except RecursionError:
        raise NoFingerprint("it is nested too deeply") from None


@functools.cache
def _library_version(module_name: str) -> str | None:
    """What stands for the code of Python, this package or an installed library. None for a user's own module."""
    top = module_name.partition(".")[0]
    if top == "rankwise" or top in LIBRARIES:
        return "in the package's digest"
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    if top in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib"))):
        return "python"
    if re.search(r"(site|dist)-packages", file):
        return digest(str(getattr(sys.modules.get(top), "__version__", "")), of_file(Path(file), None))
    return None


class _Describer:
    """Turns an object into JSON that differs whenever its behaviour may."""

    def __init__(self) -> None:
        self.open: list[int] = []

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self.open:
            return ["cycle", self.open.index(id(value))]
        self.open.append(id(value))
        try:
            return [type(value).__name__, self._describe(value)]
        finally:
            self.open.pop()

    def _describe(self, value: Any) -> Any:
        match value:
            case enum.Enum() | np.generic() | np.dtype() | torch.dtype() | torch.device() | bytes() | complex():
                return repr(value)
            case str() | os.PathLike() | range() | slice() | np.ufunc() | types.EllipsisType():
                return str(value)
            case re.Pattern():
                return [self(value.pattern), value.flags]
            case logging.Logger():
                return None
            case list() | tuple():
                return [self(inner) for inner in value]
            case set() | frozenset():
                return sorted((self(inner) for inner in value), key=json.dumps)
            case dict() | types.MappingProxyType():
                return [[self(key), self(inner)] for key, inner in value.items()]
            case torch.Tensor():
                return [
                    str(value.dtype),
                    self(value.detach().cpu().double().numpy()),
                    self(getattr(value, "meta", None)),
                ]
            case np.ndarray() if not value.dtype.hasobject:
                return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
            case functools.partial():
                return self([value.func, value.args, value.keywords])
            case types.MethodType():
                return self([value.__func__, value.__self__])
            case staticmethod() | classmethod():
                return self(value.__func__)
            case property():
                return self(value.fget)
            case types.CodeType():
                return [sys.version_info[:2], value.co_code.hex(), value.co_names, self(value.co_consts)]
            case types.ModuleType():
                return [value.__name__, _library_version(value.__name__)]
            case types.BuiltinFunctionType():
                return [value.__qualname__, self(getattr(value, "__self__", None))]
            case types.FunctionType():
                return self._function(value)
            case type():
                return self._class(value)
        if callable(value) and hasattr(value, "__wrapped__"):
            return self(value.__wrapped__)
        return self._instance(value)

    def _function(self, function: types.FunctionType) -> Any:
        version = _library_version(function.__globals__.get("__name__", ""))
        if version and "<" not in function.__qualname__ and _library_version(function.__module__ or ""):
            return [function.__module__, function.__qualname__, version]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        names = sorted(_names_in(function.__code__))
        # A config's expressions share one dictionary of everything built so far; only what they name matters.
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        if "__local_refs" in used:
            texts = _texts_in(function.__code__)
            used["__local_refs"] = {id: value for id, value in used["__local_refs"].items() if id in texts}
        for module in [
            v for v in used.values() if isinstance(v, types.ModuleType) and not _library_version(v.__name__)
        ]:
            used |= {f"{module.__name__}.{name}": vars(module)[name] for name in names if name in vars(module)}
        imported = [of_file(path, None) for name in names if name not in used and (path := _own_module_file(name))]
        return self([function.__code__, function.__defaults__, function.__kwdefaults__, cells, used, imported])

    def _class(self, kind: type) -> Any:
        if version := _library_version(kind.__module__):
            return [kind.__module__, kind.__qualname__, version]
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return [kind.__qualname__, self(members), self(kind.__bases__)]

    def _instance(self, value: Any) -> Any:
        kinds = type(value).__mro__[:-1]
        written_in_python = all(kind.__flags__ & (1 << 9) and not vars(kind).get("__slots__") for kind in kinds)
        if not hasattr(value, "__dict__") or not written_in_python:
            raise NoFingerprint(f"it holds a {type(value).__name__}, whose state cannot be read")
        return [self(type(value)), self(dict(sorted(vars(value).items())))]


def _own_module_file(name: str) -> Path | None:
    """The source of a user's module that a function imports in its body."""
    return next(
        (path for folder in sys.path if (path := Path(folder, f"{name}.py")).is_file() and "lib/python" not in folder),
        None,
    )


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


def _texts_in(code: types.CodeType) -> set[str]:
    inner = [_texts_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return {constant for constant in code.co_consts if isinstance(constant, str)}.union(*inner)
