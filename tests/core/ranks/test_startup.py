"""Ranks find each other, a backend and a network interface, or say why they cannot."""

import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import harness
from harness import bundle_words, free_port, losses, train
from rankwise.core.ranks import network, resources, startup, world
from rankwise.core.ranks.startup import Seat, choose_backend
from rankwise.errors import UserError


def gpu(card, host="a", seen=2):
    return Seat(host, "auto", card, seen)


@pytest.mark.parametrize(
    ("seats", "backend", "chosen", "warning"),
    [
        ([gpu("x"), gpu("y")], "auto", "nccl", None),
        ([gpu("x"), gpu("y")], "gloo", "gloo", None),
        ([gpu("x", seen=1), gpu("x", "b", seen=1)], "auto", "nccl", None),
        ([gpu("y"), gpu("x"), gpu("x")], "auto", "gloo", "Ranks 1, 2 share one GPU on a"),
        ([gpu("x", seen=1), gpu("y", seen=1)], "auto", "nccl", "--gpus-per-task"),
        ([Seat("a", "auto")] * 2, "auto", "gloo", None),
    ],
)
def test_the_backend_suits_the_devices(seats, backend, chosen, warning):
    result, said = choose_backend(backend, seats)
    assert result == chosen and (warning in said if warning else said is None)


@pytest.mark.parametrize(
    ("seats", "backend", "named"),
    [
        ([gpu("x"), gpu("x")], "nccl", "Ranks 0, 1 share one GPU on a.*--backend auto"),
        ([Seat("a", "cpu")] * 2, "nccl", "needs a GPU for every rank"),
        ([gpu("x"), Seat("b", "auto")], "gloo", "Rank 1 on b sees no GPU, while others do"),
    ],
)
def test_devices_that_cannot_work_together(seats, backend, named):
    with pytest.raises(UserError, match=named):
        choose_backend(backend, seats)


def raises(text):
    def call(*_, **__):
        raise RuntimeError(text)

    return call


def test_an_old_driver_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        torch.cuda, "init", raises("The NVIDIA driver on your system is too old (found version 11080).")
    )
    with pytest.raises(UserError, match=r"given GPUs.*too old \(found version 11080\).*--device cpu"):
        resources.refuse_unusable_gpus("auto")


@pytest.mark.parametrize(
    ("index", "text", "named"),
    [
        (
            0,
            "CUDA error: no kernel image is available for execution on the device",
            r"V100 \(sm_70\).*sm_80 sm_90 only",
        ),
        (0, "CUDA error: CUDA-capable device(s) is/are busy or unavailable", "another process may hold it"),
        (1, "CUDA error: invalid device ordinal", "sees 1 GPU, numbered from 0"),
    ],
)
def test_a_card_that_runs_no_kernel_is_named(monkeypatch, index, text, named):
    answers = {"device_count": 1, "get_device_name": "V100", "get_device_capability": (7, 0), "set_device": None}
    for name, answer in {**answers, "get_arch_list": ["sm_80", "sm_90"]}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", raises(text))
    with pytest.raises(UserError, match=named):
        startup.claim_gpu(torch.device("cuda", index))


@pytest.mark.parametrize(
    ("own_name", "rank", "addresses", "interface"),
    [
        ("127.0.1.1", 0, [None, None], None),
        ("127.0.1.1", 0, ["10.0.0.1", "10.0.0.1"], None),
        ("127.0.1.1", 0, [None, None, "10.0.0.2"], "ib0"),
        ("127.0.1.1", 1, [None, "192.168.0.1"], "eth0"),
        ("172.16.0.9", 1, [None, "192.168.0.1"], "eth0"),  # no address of this machine
        ("192.168.0.1", 0, [None, "10.0.0.2"], None),
    ],
)
def test_gloo_gets_an_interface_only_where_its_own_choice_fails(monkeypatch, own_name, rank, addresses, interface):
    resolver = SimpleNamespace(gethostname=lambda: "node", getaddrinfo=lambda *_: [(2, 1, 6, "", (own_name, 0))])
    monkeypatch.setattr(network, "socket", resolver)
    monkeypatch.setattr(network, "_interfaces", lambda: {"127.0.0.1": "lo", "192.168.0.1": "eth0", "10.0.0.1": "ib0"})
    monkeypatch.setattr(network, "address_towards", {"10.0.0.2": "10.0.0.1"}.get)
    assert network.gloo_interface(rank, addresses) == interface


def launcher(port, rank, size=2):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


@pytest.mark.skipif(torch.version.cuda is not None, reason="this torch may be able to use a GPU")
def test_one_rank_that_cannot_use_its_gpu_stops_all_with_the_reason(dataset, tmp_path):
    port = free_port()
    job = train(dataset, tmp_path, ranks=2, environment=lambda r: launcher(port, r) | {"CUDA_VISIBLE_DEVICES": "0" * r})
    assert job.wait().error.startswith("Rank 1 on ")
    assert job.output.count("it is a CPU build") == 2


@pytest.mark.parametrize(("rank", "named"), [(0, "these did not report: 1."), (1, "no answer from the rendezvous")])
def test_a_missing_rank_is_named(dataset, tmp_path, rank, named):
    job = train(dataset, tmp_path, environment=lambda _: launcher(free_port(), rank), hang_timeout_seconds=1)
    assert named in job.wait().error


def test_an_interface_that_the_user_names_is_used(dataset, tmp_path):
    port = free_port()
    job = train(dataset, tmp_path, ranks=2, environment=lambda r: launcher(port, r) | {"GLOO_SOCKET_IFNAME": "absent0"})
    assert "Unable to find address for: absent0" in job.wait().error and "GLOO_SOCKET_IFNAME" in job.error


def stall_in_a_group_of_two(words):
    sum_over = world.sum_over
    world.sum_over = lambda group, tensor: sum_over(group, tensor) if group.size() == 3 else time.sleep(3600)
    world.CONNECT_SECONDS = 5
    harness.bundle_main(words)


@pytest.mark.slow
def test_the_training_ranks_connect_before_any_case_is_cached(dataset, tmp_path):
    words = bundle_words(dataset, tmp_path / "run", global_batch_size=2, cache_dir=tmp_path / "cache")[2:]
    error = harness.start_ranks(stall_in_a_group_of_two, words, ranks=3).wait().error
    assert "found each other, but gloo could not connect them" in error
    assert not list(tmp_path.rglob("*.case"))


@pytest.mark.slow
def test_a_frozen_rank_0_does_not_freeze_the_watchdog(dataset, tmp_path):
    overlay = harness.mishap("SIGSTOP", 2, tmp_path)
    job = train(dataset, tmp_path / "run", ranks=2, overlay=overlay, hang_timeout_seconds=15)
    job.processes[1].join(180)
    os.kill(job.processes[0].pid, signal.SIGKILL)
    assert "No rank made progress" in job.wait().error


def join_and_compare_environments():
    import ignite.distributed  # noqa: F401  (importing sets variables of its own)

    before = dict(os.environ)
    startup.join("cpu")
    assert world.gather(world.current().local_rank) == [0, 1]
    world.disconnect()
    assert dict(os.environ) == before


def test_joining_leaves_the_environment_as_it_was():
    def task(rank):
        step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "localhost"}
        return {**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank, "MASTER_PORT": port}

    port = free_port()
    harness.start_ranks(join_and_compare_environments, ranks=2, environment=task).succeed()


@pytest.fixture
def debian_nodes(tmp_path):
    """Runs a command on two network namespaces, joined by a cable, whose own names map to 127.0.1.1."""
    spaces, started = [f"rankwise-{uuid.uuid4().hex[:8]}" for _ in range(2)], []

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    def run(words, **variables):
        for node, space in enumerate(spaces):
            hosts = tmp_path / f"hosts{node}"
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{node}\n10.99.0.{2 - node} node{1 - node}\n")
            become = f'hostname node{node} && mount --bind "$0" /etc/hosts && exec "$@"'
            command = ["ip", "netns", "exec", space, "unshare", "--uts", "--mount", "sh", "-c", become, hosts]
            added = launcher(29500, node) | {"MASTER_ADDR": "node0"} | variables
            environment = os.environ | {name: str(value) for name, value in added.items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(subprocess.Popen([*command, sys.executable, *words], env=environment, **pipes))
        output = "".join(process.communicate(timeout=300)[0] for process in started[-2:])
        return [process.returncode for process in started[-2:]], output

    try:
        ip(f"netns add {spaces[0]}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs root, and ip")
    try:
        ip(f"netns add {spaces[1]}")
        ip(f"link add cable0 netns {spaces[0]} type veth peer name cable1 netns {spaces[1]}")
        for node, space in enumerate(spaces):
            ip(f"-n {space} address add 10.99.0.{node + 1}/24 dev cable{node}")
            ip(f"-n {space} link set cable{node} up")
            ip(f"-n {space} link set lo up")
        yield run
    finally:
        for process in started:
            process.kill()
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space], check=False)


@pytest.mark.slow
def test_two_nodes_whose_names_map_to_the_loopback(dataset, reference_run, tmp_path, debian_nodes):
    codes, output = debian_nodes(bundle_words(dataset, tmp_path / "run"))
    assert codes == [0, 0], output
    assert losses(tmp_path / "run") == pytest.approx(losses(reference_run), abs=1e-4)


@pytest.mark.slow
def test_doctor_explains_nodes_that_were_told_to_use_the_loopback(debian_nodes):
    codes, output = debian_nodes(["-m", "rankwise_tools", "doctor"], GLOO_SOCKET_IFNAME="lo")
    assert codes == [1, 1] and "2 ranks on 2 hosts, gloo on lo" in output, output
    assert "an interface that all nodes share" in output.rpartition("rankwise: error:")[2]


def test_the_sbatch_example_passes_its_cores_on(tmp_path):
    (tmp_path / "srun").write_text(f'#!/bin/bash\nprintf "%s\\n" "$@" > {tmp_path}/words\n')
    (tmp_path / "srun").chmod(0o755)
    script = Path(harness.ROOT, "examples/train.sbatch")
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "7"}
    subprocess.run(["bash", script, "bundle"], env=variables, check=True, timeout=60)
    assert (tmp_path / "words").read_text().startswith("--cpus-per-task=7\n")
    assert "#SBATCH --mem" in script.read_text()
