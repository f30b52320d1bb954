"""The Python that a config needs beyond MONAI and rankwise: a user's own modules, and installed packages.

Modules are copied as they are at packing time, and only `.py` files. Packages go into `required_packages_version`.
"""

import ast
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.segmentation.plan.trust import REMEDY
from rankwise.text import unquoted

PROVIDED = {"rankwise", "monai", "torch", "numpy", "ignite", *sys.stdlib_module_names}


def texts_in(tree: Any, place: str = "") -> Iterator[tuple[str, str]]:
    """Every string of a config, with its id."""
    if isinstance(tree, str):
        yield place, tree
    elif isinstance(tree, dict | list):
        for key, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from texts_in(inner, f"{place}#{key}".lstrip("#"))


def _imports(source: str, package: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name of everything that `source` imports, and the name that it is then known by."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.asname or alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", alias.asname or alias.name) for alias in node.names)


def _config_imports(text: Any) -> list[tuple[str, str]]:
    return list(_imports(text[1:])) if isinstance(text, str) and re.match(r"\$(import|from) ", text) else []


@dataclass
class Code:
    """`files` are the modules to copy, by their path in the bundle; `packages` those to install, with versions."""

    python_path: Sequence[str]
    files: dict[str, Path] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    distributions: Any = field(default_factory=importlib.metadata.packages_distributions)

    def add_config(self, tree: Any) -> None:
        for place, text in texts_in(tree):
            is_target = place.endswith("_target_") and re.fullmatch(r"\w+(\.\w+)+", text)
            for name in [text] if is_target else [name for name, _ in _config_imports(text)]:
                if not self._add(name):
                    raise UserError(
                        f"The run uses {name}, whose source was not found. Put its folder on PYTHONPATH. {REMEDY}"
                    )

    def _add(self, name: str) -> bool:
        """Add the modules along a dotted name, and all that they import. Return whether the first was found."""
        parts = name.split(".")
        if parts[0] in PROVIDED:
            return True
        spec = PathFinder.find_spec(parts[0], self.python_path) or importlib.util.find_spec(parts[0])
        if spec is None or self._add_package(
            parts[0], spec.origin or next(iter(spec.submodule_search_locations or ()))
        ):
            return spec is not None
        for depth in range(1, len(parts) + 1):
            folders = list(spec.submodule_search_locations or ())
            inside = "/".join(parts[:depth]) + ("/__init__.py" if folders else ".py")
            if spec.origin and not spec.origin.endswith(".py"):
                raise UserError(f"The run uses the compiled module {spec.origin}. Publish it on PyPI and install that.")
            if spec.origin and inside not in self.files:
                self.files[inside] = Path(spec.origin)
                source = importlib.util.decode_source(Path(spec.origin).read_bytes())
                for imported, _ in _imports(source, ".".join(parts[: depth if folders else depth - 1])):
                    self._add(imported)  # one that is missing was optional, or training would have failed
            if depth == len(parts) or not (spec := PathFinder.find_spec(parts[depth], folders)):
                break
        return True

    def _add_package(self, top: str, location: str) -> bool:
        """A package that was installed from a folder or a URL is not on PyPI, so it counts as the user's own."""
        if not re.search(r"(site|dist)-packages", location):
            return False
        found = [importlib.metadata.distribution(name) for name in self.distributions.get(top, ())]
        published = {
            item.name: item.version.partition("+")[0] for item in found if not item.read_text("direct_url.json")
        }
        self.packages |= published
        return bool(published)

    def after_search_path(self, config: dict[str, Any]) -> dict[str, Any]:
        """Have a config reach the copied modules only once the bundle's folder is on `sys.path`.

        MONAI runs `$import` before anything else, so such imports become components.
        """
        tops = {re.split(r"/|\.py", path)[0] for path in self.files}
        imports = [pair for _, text in texts_in(config) for pair in _config_imports(text)]
        own = {known_as: name for name, known_as in imports if name.partition(".")[0] in tops}
        ids = {known_as: "own_" + known_as.replace(".", "_") for known_as in sorted(own, key=len, reverse=True)}
        used: set[str] = set()

        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return [convert(inner) for inner in value]
            if isinstance(value, dict):
                result = {key: convert(inner) for key, inner in value.items()}
                if "." in (target := str(value.get("_target_", ""))) and target.partition(".")[0] in tops:
                    earlier = value.get("_requires_", "@search_path")
                    result["_requires_"] = earlier if "@search_path" in earlier else ["@search_path", earlier]
                return result
            if pairs := _config_imports(value):
                return None if pairs[0][1] in own else value
            is_code = isinstance(value, str) and value.startswith("$") and unquoted(value) == value
            for known_as, id in ids.items() if is_code else ():
                value, count = re.subn(rf"(?<![\w.@:#'\"]){re.escape(known_as)}\b(?!=[^=])", f"@{id}", value)
                used.update([known_as] if count else [])
            return value

        converted = {id: convert(value) for id, value in config.items()}
        converted = {id: value for id, value in converted.items() if value or not _config_imports(config[id])}
        for known_as in sorted(used):
            converted[ids[known_as]] = {"_target_": "pydoc.locate", "_requires_": "@search_path", "path": own[known_as]}
        return dict(converted)
