"""Under a real Slurm of two nodes, which `.ci/slurm` starts around a command."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import harness
from harness import bundle_words, losses, status, wait_until
from rankwise.segmentation.report.table import read_table
from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags

CONFIGURATION = os.environ.get("RANKWISE_TEST_SLURM")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CONFIGURATION, reason="run by `.ci/slurm make test-slow`")]
PATIENCE_SECONDS = 240


@pytest.fixture(autouse=True)
def _at_the_login_node(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_CONF", CONFIGURATION)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(harness.TESTS), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def call(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def sbatch():
    """Submits jobs that can be pre-empted. Tests take turns, lest one pre-empt another's."""
    jobs, command = [], ["sbatch", "--parsable", "--partition=spare", "--gres=token:1"]
    with FileLock(f"{CONFIGURATION}.lock"):
        yield lambda *words: jobs.append(call(*command, *words)) or jobs[-1]
        subprocess.run(["scancel", "--quiet", *jobs], check=False)
    for log in Path().glob("slurm-*.out"):  # shown if the test fails
        print(log, log.read_text())


def field(job, name):
    return call("squeue", "--noheader", "--states=all", f"--Format={name}:", f"--job={job}")


def wait_for(job, condition):
    wait_until(lambda: condition() or field(job, "State") in ("FAILED", "COMPLETED"), PATIENCE_SECONDS, pause=0.5)
    assert condition(), field(job, "State")


def run_out_of_time(job):
    """Slurm warns three minutes before the limit, when it next looks, which it does twice a minute."""
    call("scontrol", "update", f"job={job}", "TimeLimit=3")


def pre_empt(job):
    nodes = field(job, "NodeList")
    call("srun", "--partition=urgent", "--gres=token:1", f"--nodelist={nodes}", "true")


def restart(job, run, step):
    """Slurm would keep a requeued job waiting for two minutes, and refuses to start it in the second that it ended."""
    wait_for(job, lambda: field(job, "State") == "PENDING")
    assert (status(run)["state"], status(run)["step"]) == ("stopped", step)
    call("scontrol", "update", f"job={job}", "TimeLimit=60", "StartTime=now+2")


def held_at(*steps):
    return {**harness.TINY_NETWORK, "+train#handlers": [{"_target_": "held.Hold", "steps": steps}]}


def starts(run):
    return [(start["step"], start["ranks"]) for start in json.loads((run / "run.json").read_text())["starts"]]


def test_srun_around_torchrun_on_nodes_with_caches_of_their_own(dataset, reference_run, tmp_path):
    meeting = ["--nnodes=2", "--rdzv_backend=c10d", f"--rdzv_endpoint=localhost:{harness.free_port()}"]
    torchrun = shlex.join(["python", "-m", "torch.distributed.run", *meeting, *bundle_words(dataset, "run")])
    assert "Ranks: 2" in call("srun", "--nodes=2", "sh", "-c", f"{torchrun} --cache_dir=cache$SLURM_NODEID")
    assert losses(tmp_path / "run") == pytest.approx(losses(reference_run), abs=1e-4)
    assert [len(list((tmp_path / f"cache{node}").rglob("*.case"))) for node in range(2)] == [10, 10]


def test_the_example_on_two_nodes_outlasts_its_time_and_a_pre_emption(dataset, reference_run, tmp_path, sbatch):
    lines = (harness.ROOT / "examples/train.sbatch").read_text().splitlines(keepends=True)
    script, run = tmp_path / "train.sbatch", tmp_path / "run"
    script.write_text("".join(line for line in lines if "--gpus" not in line))
    flags = {"dataset_dir": dataset, "output_dir": run, **harness.TINY}
    flags["config_file"] = repr(harness.configs(overlay=held_at(3, 7)))  # the last one counts
    job = sbatch("--nodes=2", "--ntasks-per-node=1", script, catalogue.find("dynunet_ddp"), *as_flags(flags))
    wait_for(job, (run / "held_3").exists)
    run_out_of_time(job)
    restart(job, run, 3)
    wait_for(job, (run / "held_7").exists)
    pre_empt(job)
    restart(job, run, 7)
    wait_for(job, lambda: field(job, "State") == "COMPLETED")
    assert starts(run) == [(0, 2), (3, 2), (7, 2)]
    assert losses(run) == pytest.approx(losses(reference_run), abs=1e-4)


def test_folds_as_an_array_outlast_their_time_and_a_pre_emption(dataset, reference_run, tmp_path, sbatch):
    root, overlay = tmp_path / "my folds", harness.configs(overlay=held_at(3))[-1]
    flags = {"dataset_dir": dataset, "output_dir": root, "overlay": overlay, "folds": "0,1", "device": "cpu"}
    harness.command("folds", "dynunet_ddp", "--slurm", *as_flags(flags | harness.TINY)).succeed()
    array = sbatch(root / "folds.sbatch")
    tasks = {f"{array}_{fold}": root / f"fold_{fold}" for fold in range(2)}
    for task, run in tasks.items():
        wait_for(task, (run / "held_3").exists)
    run_out_of_time(f"{array}_1")
    pre_empt(f"{array}_0")
    for task, run in tasks.items():
        restart(task, run, 3)
    for task, run in tasks.items():
        wait_for(task, lambda task=task: field(task, "State") == "COMPLETED")
        assert starts(run) == [(0, 1), (3, 1)]
    harness.command("folds", "dynunet_ddp", "--collect", "--output_dir", root).succeed()
    assert len({row["case"] for row in read_table(root / "cases.csv")}) == 4
    assert losses(root / "fold_0") == losses(reference_run)


def test_what_is_typed_in_the_shell_of_a_step_runs_alone_unless_srun_starts_it(dataset, tmp_path):
    who = shlex.join(["python", "-c", "from rankwise.core.ranks import slurm; print(slurm.tasks())"])
    labels = shlex.quote(str(dataset / "labelsTr"))
    lines = [f"{who} >typed", f"srun --overlap {who} >started", f"rankwise score {labels} {labels} >scores"]
    keyboard, terminal = pty.openpty()
    command = ["srun", "--ntasks=4", "--pty", "bash", "--norc"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as shell:
        try:
            wait_until(lambda: b"bash" in os.read(keyboard, 4096), PATIENCE_SECONDS)  # its prompt
            os.write(keyboard, f"{' && '.join(lines)}; exit\n".encode())
            assert shell.wait(PATIENCE_SECONDS) == 0, os.read(keyboard, 4096)
        finally:
            shell.terminate()
            os.close(keyboard), os.close(terminal)
    assert [Path(name).read_text().split() for name in ("typed", "started")] == [["1"], ["4"] * 4]
    assert "1.000" in Path("scores").read_text()
