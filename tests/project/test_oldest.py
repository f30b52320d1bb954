"""The oldest supported Python and torch, with rankwise installed as a user would. `make test-oldest` runs these."""

import json
import os
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import environments
import harness
from harness import losses, records
from rankwise_tools.arguments import as_flags

ENVIRONMENT = os.environ.get("RANKWISE_OLDEST_ENVIRONMENT")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ENVIRONMENT, reason="run by `make test-oldest`")]


def run(*words, cwd, check=True):
    return environments.run(Path(ENVIRONMENT), *words, cwd=cwd, check=check)


def train(dataset, folder, overlay=None, check=True):
    """Under torchrun, what `harness.train` does with two ranks. The configs are those of the checkout."""
    words = harness.bundle_words(dataset, folder, overlay)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={harness.free_port()}"]
    return run("python", *launcher, *words, cwd=harness.TESTS, check=check)  # where `parts` is found


@pytest.fixture(scope="module")
def straight(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    train(dataset, folder)
    return folder


def test_installing_kept_the_oldest_pair():
    script = "import sys, importlib.metadata as m; print(*sys.version_info[:2], m.version('torch'))"
    assert subprocess.check_output([f"{ENVIRONMENT}/bin/python", "-c", script], text=True) == "3 10 2.8.0\n"


def test_two_ranks_train_as_one_does_on_the_newest_torch(straight, reference_run):
    assert len(losses(straight)) == 10
    assert losses(straight) == pytest.approx(losses(reference_run), abs=1e-3)
    dice = [[record["mean_dice"] for record in records(run, "validation")] for run in (straight, reference_run)]
    assert dice[0] == pytest.approx(dice[1], abs=5e-3)


def test_a_stopped_run_resumes_bit_for_bit(dataset, straight, tmp_path):
    folder, stop = tmp_path / "run", harness.mishap("SIGTERM", 3, tmp_path, rank=1)
    train(dataset, folder, stop, check=False)
    assert harness.status(folder)["state"] == "stopped"
    train(dataset, folder, stop)
    assert 3 <= json.loads((folder / "run.json").read_text())["starts"][-1]["step"] < 10
    harness.assert_same_run(folder, straight)


def test_two_ranks_predict_what_the_newest_torch_does(dataset, straight, tmp_path):
    flags = {"checkpoint": straight / "models/model.pt", "precision": "fp32"}
    paths = {"dataset_dir": dataset / "imagesTr", "output_dir": tmp_path / "old"}
    run("rankwise", "launch", "dynunet_ddp", "--task=inference", "--nproc=2", *as_flags(flags | paths), cwd=tmp_path)
    harness.start("inference", dataset / "imagesTr", tmp_path / "new", **flags).succeed()
    names = [file.name for file in (dataset / "imagesTr").iterdir()]
    for name in names:
        old, new = (np.asarray(nib.load(tmp_path / side / name).dataobj) for side in ("old", "new"))
        assert len(np.unique(new)) > 1 and (old == new).mean() > 0.999
    assert len(names) == 10
