"""`rankwise doctor` passes where a run would work, and names the cause where it would not."""

import os
import re
import resource
import subprocess
import sys
import time

import psutil
import pytest

import harness


def _with_fault(fault, words):
    from rankwise.core.ranks import world
    from rankwise_tools.running import trials

    def stall(*_):
        print(f"stalled in {os.getpid()}", flush=True)
        time.sleep(3600)

    def fill_shared_memory(index, sample=trials._sample):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return sample(index)

    if world.current().rank == world.current().size - 1:
        if fault == "stuck worker":
            trials._sample = stall
        elif fault == "stuck collective":
            trials.all_reduce = stall
        elif fault == "small /dev/shm":
            trials._sample = fill_shared_memory
    harness.cli_main(words)


def doctor(*words, fault=None, **options):
    """Compiling takes long, so it is off unless the words say otherwise."""
    words = ["doctor", *([] if "--compile" in words else ["--compile", "false"]), *map(str, words)]
    return harness.start_ranks(_with_fault, fault, words, **options).wait(400)


def states(output):
    return {name: state for state, name in re.findall(r"^(ok|skipped|warning|FAILED) +(.+?)  ", output, re.M)}


def test_two_ranks_show_their_facts_and_pass(tmp_path):
    job = doctor("--cache_dir", tmp_path, "--num_workers", 1, "--timeout", 120, ranks=2).succeed()
    for fact in ("host", "device", "driver", "torch", "cores", "memory", "/dev/shm", "cache"):
        assert len(re.findall(rf"^  {fact} ", job.output, re.M)) == 2
    passed = dict.fromkeys(("rendezvous", "devices", "gloo all-reduce", "cache", "loader worker", "step"), "ok")
    assert states(job.output) == passed | {"compiled step": "skipped"}
    assert re.search(r"8 MiB on cpu at [\d.]+ GB/s", job.output)
    assert harness.files_in(tmp_path) == []


def test_faults_are_listed_with_their_ranks_and_the_other_checks_go_on(tmp_path):
    (tmp_path / "file").touch()
    job = doctor(
        "--cache_dir", tmp_path / "file", "--num_workers", 1, "--timeout", 120, fault="small /dev/shm", ranks=2
    )
    assert job.codes == [1, 1] and states(job.output)["step"] == "ok"
    assert "cache: Cannot write to the cache" in job.error
    assert "loader worker: Rank 1: " in job.error and "--shm-size" in job.error


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--device", "gpu"], "--device cannot be 'gpu'"),
        (["--precison", "fp16"], "does not take --precison"),
        (["--nproc", "0"], "--nproc cannot be '0'"),
        (["--device", "cuda"], "cannot use them"),
    ],
)
def test_impossible_flags(words, named):
    assert named in doctor(*words).error


def test_a_missing_peer_is_named_and_the_facts_are_still_shown():
    alone = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": harness.free_port()}
    job = doctor("--timeout", 3, environment=lambda _: alone)
    assert "rendezvous: Gave up after 3 seconds. Of 2 ranks, these did not report: 1." in job.error
    assert "Rank 0 of 2" in job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "named"),
    [("stuck worker", "loader worker hangs on rank 1.*--num_workers 0"), ("stuck collective", "hangs.*SOCKET_IFNAME")],
)
def test_a_hang_is_named_and_leaves_no_process(fault, named):
    job = doctor("--num_workers", 1, "--timeout", 15, fault=fault, ranks=2)
    assert re.search(named, job.error)
    stalled = int(re.search(r"stalled in (\d+)", job.output)[1])
    harness.wait_until(lambda: not psutil.pid_exists(stalled) or harness.is_gone(psutil.Process(stalled)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "option", "state", "named"),
    [
        ("exit 1", "auto", "warning", "Set CC and CXX"),
        ("exit 1", "true", "FAILED", "Set CC and CXX"),
        ("exec sleep 3600", "true", "FAILED", "did not finish in 30 seconds"),
    ],
)
def test_a_broken_compiler_fails_only_a_run_that_needs_it(tmp_path, body, option, state, named):
    (tmp_path / "g++").write_text(f"#!/bin/sh\n{body}\n")
    (tmp_path / "g++").chmod(0o755)
    variables = {"CXX": str(tmp_path / "g++"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    words = ["-m", "rankwise_tools", "doctor", "--compile", option, "--timeout", "10" if "sleep" in body else "120"]
    done = subprocess.run([sys.executable, *words], env=os.environ | variables, capture_output=True, text=True)
    assert (states(done.stdout)["compiled step"], done.returncode) == (state, state == "FAILED"), done.stdout
    assert named in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "-m rankwise_tools doctor --nproc 2",
        "-m torch.distributed.run --standalone --nproc_per_node 2 -m rankwise_tools doctor --compile false",
    ],
)
def test_under_each_launcher(words):
    done = subprocess.run([sys.executable, *words.split(), "--timeout", "120"], capture_output=True, text=True)
    assert done.returncode == 0 and "2 ranks on 1 host" in done.stdout, done.stdout + done.stderr
    assert states(done.stdout)["compiled step"] == ("skipped" if "false" in words else "ok")
