"""The manual's commands run, and its links lead somewhere. Blocks fenced as `sh` need things that a test lacks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bundles/*/docs/README.md"))]
SHORT = " --epochs 1 --steps_per_epoch 2"


def script(page):
    """The page's `bash` blocks, with every quick run cut to two steps."""
    text = "\n".join(re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)).replace("\\\n", " ")
    lines = [re.sub(r"\s+#.*", "", line) for line in text.splitlines()]
    trains = re.compile(r"^(?!.*--epochs)(?=.*quick).*(monai.bundle run|rankwise (launch|folds))")
    return "\n".join(
        re.sub(r"( \|\|.*)?$", SHORT + r"\1", line, count=1) if trains.match(line) else line for line in lines
    )


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=name)
def test_commands(page, dataset, reference_run, tmp_path):
    for folder in ("bundles", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    shutil.copytree(dataset, tmp_path / "DATA")
    shutil.copytree(reference_run, tmp_path / "RUN")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment["RANKWISE_CACHE"] = str(tmp_path / "cache")
    done = subprocess.run(
        ["bash", "-ex", "-c", script(page)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
