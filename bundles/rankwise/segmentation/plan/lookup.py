"""Finding a class that a plan names. Importing runs a module, so its source must first show that it has the class."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle import ConfigComponent

from rankwise.errors import UserError
from rankwise.segmentation.plan import trust

MOST_NAMES = 200  # to follow for one class; imports may go round in circles


def full_name(target: str) -> str:
    return target if "." in target else ConfigComponent({"_target_": target}).resolve_module_name()


def find_class(target: str, base: type) -> Any:
    """The subclass of `base` by this name, or None."""
    name = full_name(target)
    modules = list(_modules(name))
    if modules and modules[-1][0] not in sys.modules:
        homes = [[Path(home) for home in folders or [origin or ""] if home] for _, origin, folders in modules]
        if folder := trust.data_folder_of(homes[0], [home for inner in homes[1:] for home in inner]):
            raise UserError(f"{target} would import code that may have come with the run {folder}. {trust.REMEDY}")
    kind = locate(name) if _derives(name, base, set()) else None
    return kind if isinstance(kind, type) and issubclass(kind, base) else None


def _modules(name: str) -> Iterator[tuple[str, str | None, list[str]]]:
    """The name, file and folders of each module along a dotted name. None is imported."""
    parts, folders = name.split("."), list[str]()
    for depth, part in enumerate(parts if all(map(str.isidentifier, parts)) else ()):
        if module := sys.modules.get(inner := ".".join(parts[: depth + 1])):
            origin, folders = getattr(module, "__file__", None), list(getattr(module, "__path__", ()))
        elif spec := PathFinder.find_spec(part, folders) if depth else importlib.util.find_spec(part):
            origin, folders = spec.origin, list(spec.submodule_search_locations or ())
        else:
            return
        yield inner, origin, folders


def _derives(name: str, base: type, seen: set[str]) -> bool:
    """Follow bases, imports and aliases through source files, until a module is reached that is imported already."""
    if name in seen or len(seen) > MOST_NAMES or not (modules := list(_modules(name))):
        return False
    seen.add(name)
    module, origin, folders = modules[-1]
    parts = name.split(".")[len(modules) :]
    if name.startswith("rankwise."):  # which has modules that only its own finder knows
        found = locate(name)
    elif module in sys.modules:
        found = sys.modules[module]
        for part in parts:
            found = getattr(found, part, None)
    elif parts and origin and origin.endswith(".py") and Path(origin).is_file():
        package = module if folders else module.rpartition(".")[0]
        meanings = _meanings(ast.parse(Path(origin).read_bytes(), origin), parts[0], module, package)
        return any(_derives(".".join([meaning, *parts[1:]]), base, seen) for meaning in meanings)
    else:
        return False
    return isinstance(found, type) and issubclass(found, base)


def _meanings(source: ast.Module, name: str, module: str, package: str) -> Iterator[str]:
    """The dotted names that `name` stands for, or derives from, in a module."""
    for node in ast.walk(source):
        match node:
            case ast.ClassDef() if node.name == name:
                yield from (f"{module}.{ast.unparse(parent).partition('[')[0]}" for parent in node.bases)
            case ast.Assign() if name in map(ast.unparse, node.targets):
                yield f"{module}.{ast.unparse(node.value)}"
            case ast.Import():
                yield from (
                    a.name if a.asname else name for a in node.names if name == (a.asname or a.name.split(".")[0])
                )
            case ast.ImportFrom() if not node.level or (package and node.level <= package.count(".") + 1):
                home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                bound = (alias.name for alias in node.names if (alias.asname or alias.name) in (name, "*"))
                yield from (f"{home}.{name if imported == '*' else imported}" for imported in bound)
