"""A user's own code, as digests that stay the same wherever it lies, and whichever Python and libraries run it.

Any statement of such a module counts, and so does a package that was installed with `pip install -e`. Python, rankwise
and all that lies in `site-packages` do not.
"""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rankwise.core.cache import fingerprint


def digests(text: str) -> dict[str, str]:
    """By file, of the loaded modules that `text` names, and of all that they may import. Nothing is imported."""
    tops, found = set(re.findall(r"(?<![\w.])\w+", text)), {}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in tops and _is_own(name)]
    for name in names:
        if not (file := Path(_locate(name)[0] or "")).is_file():
            continue
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        shown = "/".join([*filter(None, package.split(".")), file.name])
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # as a compiled module gives
            found[shown] = fingerprint.of_file(file, None)
            continue
        if name == "__main__":
            from rankwise.core.handlers.script import definitions  # a bundle's run needs none of it
        found[shown] = fingerprint.digest(_plain(definitions(tree) if name == "__main__" else tree))
        for parts in (imported.split(".") for imported in _imports(tree, package)):
            along = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
            names += [one for one in along if one not in names and _is_own(one)]
    return found


def changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Files may come or go, as handlers do, and be renamed."""
    edited = [f"the code in {file} has changed" for file in now if before.get(file, now[file]) != now[file]]
    gone, new = ([file for file in a if a[file] not in b.values()] for a, b in ((before, now), (now, before)))
    return edited or ([f"the code in {new[0]} has taken the place of that in {gone[0]}"] if gone and new else [])


def _is_own(name: str) -> bool:
    file, folders = _locate(top := name.partition(".")[0])
    return top not in ("rankwise", "rankwise_tools") and not fingerprint.is_library(top, file or "".join(folders[:1]))


def _locate(name: str) -> tuple[str | None, list[str]]:
    """A module's file, and a package's folders."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None), list(getattr(sys.modules[name], "__path__", ()))
    parent, _, last = name.rpartition(".")
    spec = PathFinder.find_spec(last, _locate(parent)[1]) if parent else importlib.util.find_spec(last)
    return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if node.level <= len(package and package.split(".")):
                home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{home}.{alias.name}" for alias in node.names)
            case ast.Call(args=[ast.Constant(str(name)), *_]) if "import" in ast.unparse(node.func):
                yield from re.findall(r"^\w[\w.]*$", name)


def _plain(node: Any) -> Any:
    """Without comments, docstrings and layout, or the empty fields that differ between versions of Python."""
    if isinstance(node, list):
        return [_plain(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if isinstance(node, ast.AST):
        return [type(node).__name__, {key: _plain(x) for key, x in ast.iter_fields(node) if x not in (None, [])}]
    return ascii(node)
