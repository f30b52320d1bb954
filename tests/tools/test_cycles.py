"""Imports among the tools run one way. Those inside functions, and those for type checking, count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import rankwise_tools


def imports(package):
    """Each module's dotted name, with those of the package's modules that it imports."""
    files = {".".join(path.relative_to(package.parent).with_suffix("").parts): path for path in package.rglob("*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {}
    for module, path in files.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                folder = ".".join(path.parent.relative_to(package.parent).parts)
                source = resolve_name("." * node.level + (node.module or ""), folder)
                members = {f"{source}.{alias.name}" for alias in node.names}
                named |= {member if member in files else source for member in members}
        graph[module] = named & files.keys()
    return graph


def cycle(graph, depth):
    """Among the names cut to `depth` parts, or None."""
    sorter = TopologicalSorter()
    for module, imported in graph.items():
        own, *others = (".".join(name.split(".")[:depth]) for name in (module, *imported))
        sorter.add(own, *({*others} - {own}))
    try:
        sorter.prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "folders"])
def test_the_tools_have_no_cycle(depth):
    graph = imports(Path(rankwise_tools.__file__).parent)
    assert "rankwise_tools.running.examination" in graph["rankwise_tools.running.doctor"]
    assert cycle(graph, depth) is None


def test_a_cycle_of_folders_is_found_through_a_function(tmp_path):
    for name, text in {"a/x": "from top.b import y", "a/z": "", "b/y": "def f():\n from ..a.z import g"}.items():
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / f"{name}.py").write_text(text)
    graph = imports(tmp_path / "top")
    assert cycle(graph, None) is None
    assert {*cycle(graph, 2)} == {"top.a", "top.b"}
