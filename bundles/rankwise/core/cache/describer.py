"""Looking into a transform: its arguments, its code, and all that the code names."""

import dis
import enum
import functools
import hashlib
import importlib.metadata
import json
import logging
import operator
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import ImageReader
from monai.transforms import Compose, TraceableTransform

from rankwise.core.cache.fingerprint import LIBRARIES, NoFingerprint, digest, is_library, of_file, own_code

# MONAI's readers for other formats, and the distributions that do their work.
READERS = {"ITKReader": "itk", "PydicomReader": "pydicom", "NrrdReader": "pynrrd", "PILReader": "pillow"}


@functools.cache
def _library_version(module_name: str) -> str | None:
    """What stands for the code of Python, this package or an installed library. None for a user's own module."""
    top = module_name.partition(".")[0]
    if top in LIBRARIES:
        return "in the package's digest"
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    if top == "rankwise":
        return own_code(module_name)
    if top in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib"))):
        return "python"
    if file and is_library(top, file):
        return digest(str(getattr(sys.modules.get(top), "__version__", "")), of_file(Path(file), None))
    return None


class Describer:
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
            case logging.Logger() | ImportError():  # the latter is MONAI's stand-in for a package that is absent
                return None
            case list() | tuple():
                return [self(inner) for inner in value]
            case set() | frozenset():
                return sorted((self(inner) for inner in value), key=json.dumps)
            case dict() | types.MappingProxyType():
                return [[self(key), self(inner)] for key, inner in value.items()]
            case torch.Tensor():
                raw = value.as_subclass(torch.Tensor).detach().cpu().contiguous().reshape(-1).view(torch.uint8)
                return self([value.dtype, value.shape, raw.numpy(), getattr(value, "meta", None)])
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
            case functools.cached_property():
                return self(value.func)
            case operator.itemgetter() | operator.attrgetter() | operator.methodcaller():
                return self(value.__reduce__())
            case types.CodeType():
                handlers = getattr(value, "co_exceptiontable", b"")  # Python 3.10 has them in the code
                code = [value.co_code, handlers, value.co_names, value.co_varnames, value.co_consts]
                return self([sys.version_info[:2], *code])
            case types.ModuleType():
                file = getattr(value, "__file__", None)
                return [value.__name__, _library_version(value.__name__) or (file and of_file(Path(file), None))]
            case types.MethodDescriptorType() | types.WrapperDescriptorType():
                return [value.__name__, self(value.__objclass__)]
            case types.BuiltinFunctionType():
                return [value.__qualname__, self(getattr(value, "__self__", None))]
            case types.FunctionType():
                return self._function(value)
            case type():
                return self._class(value)
        if hasattr(value, "__dict__") and all(map(_keeps_state_in_dict, type(value).__mro__[:-1])):
            return [self(type(value)), self(_state_of(value))]
        if callable(value) and hasattr(value, "__wrapped__"):
            return self(value.__wrapped__)
        raise NoFingerprint(f"it holds a {type(value).__name__}, whose state cannot be read")

    def _function(self, function: types.FunctionType) -> Any:
        version = _library_version(function.__globals__.get("__name__", ""))
        if version and "<" not in function.__qualname__ and _library_version(function.__module__ or ""):
            return [function.__module__, function.__qualname__, version]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        names = sorted({name for code in _codes_in(function.__code__) for name in code.co_names})
        # A config's expressions share one dictionary of everything built so far; only what they name matters.
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        if "__local_refs" in used:
            texts = [constant for code in _codes_in(function.__code__) for constant in code.co_consts]
            used["__local_refs"] = {id: value for id, value in used["__local_refs"].items() if id in texts}
        imported = list(_imported_by(function))
        # Of a user's own modules, follow the members that the code names, down through packages.
        modules = [value for value in (*used.values(), *cells, *imported) if _is_own_module(value)]
        for module in modules:
            members = {name: vars(module)[name] for name in names if name in vars(module)}
            used |= {f"{module.__name__}.{name}": member for name, member in members.items()}
            modules += [member for member in members.values() if _is_own_module(member) and member not in modules]
        return self([function.__code__, function.__defaults__, function.__kwdefaults__, cells, used, imported])

    def _class(self, kind: type) -> Any:
        if version := _library_version(kind.__module__):
            with suppress(KeyError, importlib.metadata.PackageNotFoundError):
                version += importlib.metadata.version(READERS[kind.__name__])
            return [kind.__module__, kind.__qualname__, version]
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return [kind.__qualname__, self(members), self(kind.__bases__)]


def _state_of(instance: Any) -> dict[str, Any]:
    state = dict(vars(instance))
    if isinstance(instance, Compose):
        state.pop("R", None)  # it always has a generator, which only its random members would draw from
    if isinstance(instance, ImageReader):
        state = {name: inner for name, inner in state.items() if name not in ("filenames", "has_series")}  # last read
    if isinstance(instance, TraceableTransform):
        state["_tracing"] = instance.tracing  # kept in a thread-local object that appears on first use
    return dict(sorted(state.items()))


def _keeps_state_in_dict(kind: type) -> bool:
    is_heap_type, members = kind.__flags__ & (1 << 9), vars(kind)
    is_written_in_c = not is_heap_type or isinstance(members.get("__new__"), types.BuiltinFunctionType)
    return not is_written_in_c and not members.get("__slots__")


def _is_own_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not _library_version(value.__name__)


def _imported_by(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """The modules that a function imports in its body."""
    for code in _codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    yield __import__(step.argval, function.__globals__, None, members.argval or (), level.argval)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)
