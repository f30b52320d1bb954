"""Installing outside the checkout. Nothing is downloaded."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

import environments
import harness
from rankwise_tools import catalogue

tomllib = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # pytest brings it
PROJECT = tomllib.loads((harness.ROOT / "pyproject.toml").read_text())
needs_hatchling = pytest.mark.skipif(not importlib.util.find_spec("hatchling"), reason="needs the extra test-slow")


def test_every_bundle_has_its_place_in_the_wheel_and_names_the_projects_dependencies():
    sources = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["sources"]
    # One with a marker only makes something faster.
    dependencies = {r.name for r in map(Requirement, PROJECT["project"]["dependencies"]) if not r.marker}
    dependencies -= {"monai", "torch", "chardet"}  # only earlier packed bundles import the last
    for name, folder in catalogue.shipped().items():
        assert sources[f"bundles/{name}"] == f"rankwise_tools/bundles/{name}"
        metadata = json.loads((folder / "configs/metadata.json").read_text())
        assert metadata["required_packages_version"].keys() == dependencies


def test_help_and_a_mistyped_flag_import_nothing_heavy():
    script = """if True:
        from rankwise_tools import cli
        for words in (["--help"], *([name, "--help"] for name in cli.COMMANDS), ["check", "DATA", "--quik"]):
            cli.sys.argv[1:] = words
            cli.main()
    """
    result = subprocess.run([sys.executable, "-X", "importtime", "-c", script], capture_output=True)
    assert b"pack RUN" in result.stdout and b"Did you mean --quick?" in result.stderr
    assert not {b"torch", b"monai", b"numpy"} & {line.split()[-1] for line in result.stderr.splitlines()}


def call(*words, cwd=None):
    result = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel_from_sdist(folder):
    call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=harness.ROOT)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "source")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=next(folder.glob("source/*")))
    return next(folder.glob("*.whl"))


def wheel_from_git(folder):
    """What `pip install git+URL` builds."""
    if not (harness.ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    url = f"git+{harness.ROOT.as_uri()}"
    call(sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", "-w", folder, url)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
@needs_hatchling
@pytest.mark.parametrize("build", [wheel_from_sdist, wheel_from_git])
def test_an_installed_copy_has_the_command_the_bundles_and_the_schemas(build, tmp_path):
    wheel = build(tmp_path)
    schemas = {f"rankwise/schemas/{path.name}" for path in (harness.ROOT / "schemas").iterdir()}
    assert {*schemas, "rankwise/py.typed", "rankwise_tools/py.typed"} < set(zipfile.ZipFile(wheel).namelist())
    environment = environments.create(tmp_path / "venv", PROJECT["project"]["dependencies"])
    call(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-index", wheel)
    listed = environments.run(environment, "rankwise", "list", cwd=tmp_path).stdout
    assert listed.count(str(environment)) == 4 and str(harness.ROOT) not in listed
    environments.run(environment, "rankwise", "copy", "swin_unetr_btcv", "mine", cwd=tmp_path)
    assert harness.files_in(tmp_path / "mine") == harness.files_in(catalogue.find("swin_unetr_btcv"))
    if build is wheel_from_sdist:  # the demo takes a minute, and both wheels hold the same files
        environments.run(environment, "rankwise", "demo", "--output_dir", "demo", cwd=tmp_path)
        assert len(list(tmp_path.glob("demo/inference/*.nii.gz"))) == 20


def test_make_wheels_gathers_every_dependency_that_a_machine_is_not_asked_for():
    recipe = call("make", "--dry-run", "wheels", cwd=harness.ROOT)
    missing = {r.name for r in map(Requirement, PROJECT["project"]["dependencies"])} - set(
        re.findall(r"[\w-]+", recipe)
    )
    assert missing == {"torch", "scipy", "matplotlib", "pillow", "tensorboard", "chardet"}
