"""New virtual environments that link to the packages installed here, since torch is too large to install twice."""

import importlib.metadata
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement


def create(folder, requirements):
    """An environment with just these distributions and what they depend on."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    waiting, seen = [Requirement(text) for text in requirements], set()
    while waiting:
        requirement = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        distribution = importlib.metadata.distribution(requirement.name)
        assert requirement.specifier.contains(distribution.version), requirement
        if distribution.name not in seen:
            seen.add(distribution.name)
            waiting += map(Requirement, distribution.requires or ())
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(distribution.locate_file(top))
    return Path(folder)


def run(environment, program, *words, cwd, check=True):
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    command = [str(environment / "bin" / program), *map(str, words)]
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=400)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result
