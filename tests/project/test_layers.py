"""Imports run one way, in the order that the architecture page gives."""

import re

from harness import ROOT


def test_a_folder_imports_only_from_those_above_it():
    page = (ROOT / "docs/architecture.md").read_text().partition("## The package")[2].partition("##")[0]
    order = re.findall(r"^\| `(\w+)", page, re.M)
    package = ROOT / "bundles/rankwise"
    assert {path.parent.name for path in package.glob("*/__init__.py")} <= set(order)
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        allowed = order[: order.index(own) + 1] if own in order else []
        imported = set(re.findall(r"^\s*(?:from|import) rankwise[._](\w+)", path.read_text(), re.M))
        assert not imported & {*order, "tools"} - set(allowed), path


def test_only_the_edge_knows_of_the_parser():
    package = ROOT / "bundles/rankwise"
    knowing = {
        path.parent.name for path in package.rglob("*.py") if re.search("ConfigParser|_getframe", path.read_text())
    }
    assert knowing <= {"bundle", "cache"}  # a partitioned dataset looks for the sampler that calls it
