"""Under a real Slurm. These submit jobs of two tasks, so they run only with RANKWISE_TEST_SLURM=1."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness import bundle_words, losses, status, wait_until
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("RANKWISE_TEST_SLURM"), reason="needs Slurm")]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]


def call(*words, **options):
    return subprocess.run(words, check=True, capture_output=True, text=True, timeout=300, **options).stdout.strip()


@pytest.mark.parametrize(("tasks", "inside"), [("--ntasks=2", []), ("--ntasks=1", TORCHRUN)])
def test_srun_gives_the_losses_of_one_process(dataset, reference_run, tmp_path, tasks, inside):
    output = call("srun", tasks, sys.executable, *inside, *bundle_words(dataset, tmp_path))
    assert "Ranks: 2" in output
    assert losses(tmp_path) == pytest.approx(losses(reference_run), abs=1e-4)


def test_the_sbatch_example_saves_requeues_and_finishes(dataset, tmp_path):
    lines = (harness.ROOT / "examples/train.sbatch").read_text().splitlines(keepends=True)
    script, run = tmp_path / "train.sbatch", tmp_path / "run"
    script.write_text("".join(line for line in lines if "--gpus" not in line))
    flags = as_flags({"dataset_dir": dataset, "output_dir": run, **harness.TINY, "epochs": 4})
    size = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--mem-per-cpu=2G"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    job = call(
        "sbatch", "--parsable", *size, script, catalogue.find("dynunet_ddp"), *flags, cwd=tmp_path, env=environment
    )
    try:
        wait_until(lambda: losses(run))
        call("scancel", "--batch", "--signal=USR1", job)
        wait_until(lambda: call("squeue", "--noheader", "--format=%T", f"--job={job}") == "PENDING")
        assert (status(run)["state"], status(run)["reason"]) == ("stopped", "SIGUSR1")
        call("scontrol", "update", f"job={job}", "StartTime=now+15")  # Slurm refuses a restart in the same second
        wait_until(lambda: status(run)["state"] == "finished", timeout=400)
        assert len(losses(run)) == 20
    finally:
        subprocess.run(["scancel", job], check=False)
