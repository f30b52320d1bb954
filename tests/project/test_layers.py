"""Imports run one way, and what is named loads little."""

import ast
import re
import subprocess
import sys

from harness import ROOT

PACKAGE = ROOT / "bundles/rankwise"
# Each may import only from those before it. The modules at the top are for all, and `migrations` knows all.
ORDER = ["core.ranks", "core.cache", "core.engine", "core.handlers", "segmentation", "extras", "bundle"]
# The plain path enters a side room only inside a function, when an option asks for it.
DOORS = {"segmentation.networks.tuned", "segmentation.training.gradient"}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


def level(name):
    return next((place for place, folder in enumerate(ORDER) if f"{name}.".startswith(f"{folder}.")), -1)


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rankwise"):
            assert not node.module.startswith("rankwise_tools")
            yield from (f"{node.module}.{alias.name}".removeprefix("rankwise.") for alias in node.names)


def test_a_layer_imports_only_from_those_before_it():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "migrations.py"}:
        tree, name = ast.parse(path.read_bytes()), name_of(path)
        imported = list(imports(tree.body if name in DOORS else ast.walk(tree)))
        assert [other for other in imported if level(other) > level(name)] == [], name
        if name.startswith("core."):
            assert [other for other in imported if other.startswith(("migrations", "schema"))] == [], name


def test_only_the_edge_knows_of_the_parser():
    knowing = {name_of(path) for path in PACKAGE.rglob("*.py") if re.search("ConfigParser|_getframe", path.read_text())}
    # A partitioned dataset looks for the sampler that calls it.
    assert {name for name in knowing if not name.startswith("bundle.")} == {"core.cache.partitioned"}


def test_the_stub_has_the_public_names():
    import rankwise

    stub = re.findall(r"from rankwise\.(\S+) import (\w+) as", (PACKAGE / "__init__.pyi").read_text())
    assert {name: module for module, name in stub} == rankwise._MODULES
    assert all(callable(getattr(rankwise, name)) for name in rankwise.__all__)


def test_the_names_of_an_adopted_bundle_load_only_the_core():
    names = set(re.findall(r'"rankwise\.(\w+)"', (ROOT / "tools/rankwise_tools/running/adopt.py").read_text()))
    script = f"import rankwise, sys; [getattr(rankwise, name) for name in {names}]; "
    script += "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('rankwise')), sep='\\n')"
    files = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).splitlines()
    assert len(names) > 10 and not [file for file in files if "segmentation" in file]
    assert sum(len((PACKAGE / file).read_text().splitlines()) for file in files) <= 4500
