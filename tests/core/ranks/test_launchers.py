"""The same configs under every launcher. These start whole interpreters, so most are slow."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import harness
from harness import (
    SLOW_STEPS,
    assert_same_run,
    bundle_words,
    free_port,
    is_gone,
    losses,
    mishap,
    status,
    train,
    wait_until,
)
from rankwise.core.ranks import slurm, world
from rankwise_tools.arguments import as_flags

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def launch_words(data, output, overlay=None, **flags):
    file = harness.configs(overlay={**harness.TINY_NETWORK, **(overlay or {})})[-1]
    flags = {"dataset_dir": data, "output_dir": output, **harness.TINY, "nproc": 2, "overlay": file, **flags}
    return [sys.executable, "-m", "rankwise_tools", "launch", "dynunet_ddp", *as_flags(flags)]


@pytest.fixture
def spawn(tmp_path):
    """Starts a command with its output in `process.log`, and leaves nothing of it running."""
    started = []

    def start(command):
        log = tmp_path / f"output{len(started)}.txt"
        with open(log, "w") as file:
            environment = os.environ | {"PYTHONPATH": str(harness.TESTS)}
            started.append(psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment, cwd=tmp_path))
        started[-1].log = log
        return started[-1]

    yield start
    for launcher in started:
        if not is_gone(launcher):
            for process in [*launcher.children(recursive=True), launcher]:
                process.kill()


def test_srun_with_one_task_a_rank(dataset, reference_run, tmp_path):
    def task(rank):
        step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "localhost"}
        return {**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank, "MASTER_PORT": port}

    port, places = free_port(), tmp_path / "places"
    places.mkdir()
    overlay = {"extra_transforms": [{"_target_": "parts.NotePlace", "folder": str(places)}]}
    train(dataset, tmp_path / "run", ranks=2, environment=task, overlay=overlay, num_workers=1).succeed()
    assert losses(tmp_path / "run") == pytest.approx(losses(reference_run), abs=1e-4)
    assert harness.files_in(places) == [f"rank {rank} of 2 on cpu, worker True" for rank in range(2)]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0},
        {"RANK": 0, "WORLD_SIZE": 4},
    ],
)
def test_a_command_waits_for_no_other_task(dataset, variables):
    for words in (["score", dataset / "labelsTr", dataset / "labelsTr"], ["check", dataset]):
        harness.start_ranks(harness.cli_main, [*map(str, words)], environment=lambda _: variables).succeed()
    train = harness.start_ranks(harness.cli_main, ["train", str(dataset)], environment=lambda _: variables)
    assert "A launcher has already started several ranks" in train.wait().error


def test_a_batch_script_with_several_tasks_is_one_process(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert world.current() == world.World()


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[03-05,09],big1", "gpu03"), ("r[1-2]n[07,11].ib", "r1n07.ib")]
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert slurm.first_host(nodes) == first


def test_launch_passes_sigusr1_on_and_exits_with_75(dataset, tmp_path, spawn):
    run = tmp_path / "run #1, 2024.10"
    launcher = spawn(launch_words(dataset, run, SLOW_STEPS, epochs=100))
    wait_until(lambda: losses(run))
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.wait(60) == 75, launcher.log.read_text()
    assert (status(run)["state"], status(run)["step"]) == ("stopped", len(losses(run)))


def test_torchrun_ends_on_the_cause(dataset, tmp_path, spawn):
    launcher = spawn([*TORCHRUN, "--standalone", "--nproc_per_node=2", *bundle_words(tmp_path / "absent", "run")])
    assert launcher.wait(120) != 0
    assert f"dataset_dir {tmp_path / 'absent'} does not exist" in "".join(launcher.log.read_text().splitlines()[-3:])


@pytest.mark.slow
def test_spawn_from_a_users_script(dataset, reference_run, tmp_path, spawn):
    flags = {"config_file": harness.configs(overlay=harness.TINY_NETWORK), "dataset_dir": str(dataset), **harness.TINY}
    script = tmp_path / "script.py"
    script.write_text(f"""
import monai.bundle, torch
def main(rank):
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
    monai.bundle.run(output_dir="run", **{flags!r})
    torch.distributed.barrier()
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    launcher = spawn([sys.executable, str(script)])
    assert launcher.wait(180) == 0, launcher.log.read_text()
    assert losses(tmp_path / "run") == pytest.approx(losses(reference_run), abs=1e-4)


@pytest.mark.slow
def test_torchrun_recovers_from_a_killed_rank(dataset, reference_run, tmp_path, spawn):
    words = bundle_words(dataset, "run", mishap("SIGKILL", 7, tmp_path, rank=1))
    launcher = spawn([*TORCHRUN, "--standalone", "--nproc_per_node=2", "--max-restarts=1", *words])
    assert launcher.wait(240) == 0, launcher.log.read_text()
    assert "Resuming after step" in launcher.log.read_text()
    assert losses(tmp_path / "run") == pytest.approx(losses(reference_run), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_torchrun_saves_and_leaves_no_process(dataset, tmp_path, spawn, number):
    run = tmp_path / "run"
    words = bundle_words(dataset, run, SLOW_STEPS, epochs=100, num_workers=1)
    launcher = spawn([*TORCHRUN, "--standalone", "--nproc_per_node=2", *words])
    wait_until(lambda: losses(run))
    family = launcher.children(recursive=True)
    assert len(family) == 4
    launcher.send_signal(number)
    wait_until(lambda: all(map(is_gone, family)), timeout=30)
    assert (status(run)["state"], status(run)["step"]) == ("stopped", len(losses(run)))
    assert max(run.glob("checkpoints/*.pt")).name == f"step_{len(losses(run)):09d}.pt"


def forked_rank(rank, port, words):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    harness.bundle_main(words[2:])


def forking_launcher(words):
    torch.multiprocessing.start_processes(forked_rank, (free_port(), words), nprocs=2, start_method="fork")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_soak_of_random_kills(dataset, tmp_path, spawn):
    """$RANKWISE_SOAK_KILLS sets the length. Kills strike ranks and the launcher: caching, saving and at any time."""
    kills, chance = int(os.environ.get("RANKWISE_SOAK_KILLS", 9)), random.Random(0)
    run, cache = tmp_path / "run", tmp_path / "cache"
    flags = {"epochs": kills + 1, "checkpoint_interval_seconds": 0, "cache_dir": cache, "num_workers": 1}
    flags |= {"global_batch_size": 2, "patch_size": "16,16,16", "val_interval": 2}
    # A slow pace keeps the run from finishing before its last kill; it changes no result.
    pace = {"+train#handlers": [{"_target_": "parts.Pace", "seconds": 0.1}]}
    straight = train(dataset, tmp_path / "straight", ranks=2, **flags).wait(1000).succeed().folder
    for kill in range(kills):
        moment, before = ("caching", "saving", "any")[kill % 3], len(losses(run))
        for entry in cache.rglob("*.case") if moment == "caching" else ():
            entry.unlink()
        if kill % 10 == 8:
            launcher = spawn(launch_words(dataset, run, pace, **flags))
        else:  # forked from a process that has imported MONAI, which makes a kill five times cheaper
            job = harness.start_ranks(forking_launcher, bundle_words(dataset, run, pace, **flags))
            launcher = psutil.Process(job.processes[0].pid)
        if moment == "caching":
            wait_until(lambda: any(cache.glob("*/*/*.case")), pause=0.002)
        else:
            wait_until(lambda before=before: len(losses(run)) > before)
            time.sleep(chance.uniform(0, 0.3))
        family, victim = launcher.children(recursive=True), chance.choice([launcher, *launcher.children()])
        if moment == "saving":
            wait_until(lambda: any(Path(run, "checkpoints").glob(".*.partial")), pause=0.0005)
        victim.kill()
        wait_until(lambda doomed=(launcher, *family): all(map(is_gone, doomed)), timeout=30)
    assert status(run)["state"] != "finished"
    train(dataset, run, ranks=2, **flags).wait(1000).succeed()
    assert_same_run(run, straight)
