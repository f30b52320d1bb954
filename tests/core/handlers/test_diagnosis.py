"""The diagnosis, the progress display and the profiler. That a healthy run gets no alarm needs an idle machine, and is
checked by `benchmarks.diagnosis`."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

import harness
import parts
import rankwise
from harness import train
from rankwise.core.handlers.diagnosis import Diagnosis
from rankwise.core.handlers.verdict import Circumstances, diagnose
from rankwise.core.ranks import cards, cores, world
from rankwise.core.ranks.clock import PARTS, STEP_PARTS
from rankwise_tools.arguments import as_flags

STEPS = {"epochs": 1, "steps_per_epoch": 8, "fold": "all", "global_batch_size": 2}


def rank(**seconds):
    return {**dict.fromkeys((*STEP_PARTS, "without_a_core"), 0.0), **seconds}


HEALTHY = rank(data=3, compute=88, communication=4, waiting=4, other=1, without_a_core=5)
HUNGRY = rank(data=60, compute=40)
WAITING, SLOW = rank(compute=50, waiting=50), rank(compute=100)


@pytest.mark.parametrize(
    ("ranks", "circumstances", "bound", "words"),
    [
        ([HEALTHY], {}, "compute", "as it should be"),
        ([HEALTHY] * 8, {"cache_exceeds_memory": True}, "compute", "88%"),
        ([rank()], {}, "compute", "0%"),
        ([HUNGRY] * 2, {"workers": 2}, "data", "raise num_workers from 2"),
        ([HUNGRY], {"cache_exceeds_memory": True}, "data", "does not fit in memory"),
        ([{**HUNGRY, "without_a_core": 40}], {"workers": 4}, "data", "a core for each"),
        ([{**HUNGRY, "without_a_core": 40}], {}, "contention", "40%"),
        ([{**HUNGRY, "without_a_core": 25}], {}, "data", "60%"),
        ([rank(compute=30, waiting=70), rank(compute=100, without_a_core=25)], {}, "straggler", "Rank 1"),
        ([rank(compute=60, communication=40)] * 2, {}, "communication", "global_batch_size"),
        ([WAITING, WAITING, SLOW, WAITING], {}, "straggler", "Rank 2 is slow, and the others wait 50%"),
        ([WAITING, rank(compute=50, other=50)], {}, "straggler", "Rank 1"),
        ([rank(compute=20, waiting=80), rank(compute=20, data=80)], {}, "straggler", "its data comes late"),
        ([SLOW, SLOW, WAITING], {"slots": [2, 2, 1]}, "straggler", "a multiple of 3"),
        ([rank(compute=100, without_a_core=50)] * 2, {}, "contention", "The cores are shared"),
        ([WAITING, rank(compute=100, without_a_core=50)], {}, "contention", "The cores of rank 1"),
        ([HEALTHY], {"device_is_shared": True}, "contention", "GPU"),
        ([rank(compute=40, other=60)], {}, "compute", "Handlers take 60%"),
    ],
)
def test_rules(ranks, circumstances, bound, words):
    found, sentence = diagnose(ranks, Circumstances(**{"slots": [1] * len(ranks), "workers": 0, **circumstances}))
    assert found == bound
    assert words in sentence


def test_the_wait_for_a_core_is_that_of_the_busy_threads():
    before = {"main": (10, 1), "gone": (5, 5), "messenger": (0, 0)}
    after = {"main": (20, 2), "helper": (6, 4), "messenger": (0.1, 9)}
    assert cores.seconds_without_a_core(before, after) == 4
    assert cores.seconds_without_a_core({}, {}) == 0


def diagnosis(folder):
    """The file, once its parts are seen to add up."""
    found = json.loads((folder / "diagnosis.json").read_text())
    for own in found["ranks"]:
        assert list(own["seconds"]) == list(PARTS)
        assert min(own["seconds"].values()) >= 0
        assert sum(own["seconds"].values()) == pytest.approx(own["wall_seconds"], rel=0.05)
    return found


class IdleMachine:
    """Hides the other tests, which really do contend for the cores."""

    def attach(self, trainer):
        cores.read_threads = dict


IDLE = {"_target_": "test_diagnosis.IdleMachine"}


def test_a_data_bound_run(dataset, tmp_path):
    slow = {"_target_": "parts.Tally", "path": str(tmp_path / "tally"), "seconds": 0.2}
    overlay = {"extra_transforms": [slow], "+train#handlers": [IDLE]}
    job = train(dataset, tmp_path / "run", overlay=overlay, **STEPS).succeed()
    found = diagnosis(tmp_path / "run")
    assert found["bound"] == "data"
    assert "num_workers" in found["summary"] and found["summary"] in job.output
    assert found["ranks"][0]["seconds"]["data"] >= 8 * 2 * 0.2
    assert found["ranks"][0]["steady_seconds"]["data"] >= 5 * 2 * 0.2


class SlowRank:
    def __init__(self, rank, seconds):
        self.rank, self.seconds = rank, seconds

    def attach(self, trainer):
        if rankwise.whoami().rank == self.rank:
            parts.Pace(self.seconds).attach(trainer)


def test_a_slow_rank_is_named_early_and_at_the_end(dataset, tmp_path):
    overlay = {
        "+train#handlers": [{"_target_": "test_diagnosis.SlowRank", "rank": 1, "seconds": 0.5}, IDLE],
        f"train#handlers#{_place_of('rankwise.Diagnosis')}#early_steps": 6,
    }
    job = train(dataset, tmp_path, overlay=overlay, ranks=2, **STEPS).succeed()
    found = diagnosis(tmp_path)
    assert found["bound"] == "straggler"
    assert job.output.count("Rank 1 is slow") == 2
    assert found["ranks"][0]["seconds"]["waiting"] > found["ranks"][1]["seconds"]["waiting"] + 8 * 0.25


def _place_of(target):
    with open(harness.configs()[0]) as file:
        return [handler["_target_"] for handler in json.load(file)["train"]["handlers"]].index(target)


def words(dataset, folder, **flags):
    configs = harness.configs(overlay=harness.TINY_NETWORK)
    return ["run", f"--config_file={configs!r}", *as_flags({"dataset_dir": dataset, "output_dir": folder, **flags})]


def run_on_core(core, words):
    os.sched_setaffinity(0, [core])
    harness.bundle_main(words)


@pytest.mark.skipif(not cores.read_threads(), reason="the kernel does not tell")
def test_a_competing_job(dataset, tmp_path):
    core = min(os.sched_getaffinity(0))
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        os.sched_setaffinity(rival.pid, [core])
        harness.start_ranks(run_on_core, core, words(dataset, tmp_path, **STEPS | {"steps_per_epoch": 20})).succeed()
    finally:
        rival.kill()
        rival.wait()
    assert diagnosis(tmp_path)["bound"] == "contention"


def test_validating_and_saving_are_parts_of_their_own(reference_run):
    found = diagnosis(reference_run)
    (own,) = found["ranks"]
    assert found["steps"] == 10
    assert min(own["seconds"][part] for part in ("start_up", "compute", "validating", "saving")) > 0
    assert own["seconds"]["communication"] == 0
    steady = sum(record["compute_s"] for record in harness.records(reference_run)[3:])
    assert own["steady_seconds"]["compute"] == pytest.approx(steady, rel=0.2)


def run_on_terminal(name, words):
    terminal = os.open(name, os.O_WRONLY)
    os.dup2(terminal, 2)
    harness.bundle_main(words)


def test_progress_is_a_bar_on_a_terminal_and_lines_in_the_log(dataset, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    harness.start_ranks(run_on_terminal, os.ttyname(theirs), words(dataset, tmp_path, **STEPS)).succeed()
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    line = r"step 8/8: loss \d\.\d+, [\d.]+ samples/s, 0:00:00 left"
    assert re.search(rf"\r100%\|.*{line}", shown.decode())
    log = (tmp_path / "train.log").read_bytes().decode()
    assert re.search(line, log)
    assert "\r" not in log and "%|" not in log


@pytest.mark.parametrize(("asked", "recorded", "ranks"), [(2, 2, 2), (50, 8, 1)])
def test_the_profiler_records_the_steps_asked_for(dataset, tmp_path, asked, recorded, ranks):
    job = train(dataset, tmp_path, profile_steps=asked, ranks=ranks, **STEPS).succeed()
    assert job.output.count("The profiler's traces are in") == 1
    for number in range(ranks):
        events = json.loads((tmp_path / "profile" / f"rank_{number}.json").read_text())["traceEvents"]
        assert sum(event["name"].startswith("Optimizer.step") for event in events) == recorded


@pytest.mark.parametrize(
    ("listing", "ranks", "is_shared"),
    [
        ("GPU-ours, 70000\nGPU-other, 9000", 1, False),  # however much of it torch does not know of
        ("GPU-ours, 70000\nGPU-ours, 520", 1, False),
        ("GPU-ours, 9000\nGPU-ours, 2000", 1, True),
        ("GPU-ours, 9000\nGPU-ours, 9000", 2, False),
        ("GPU-ours, [N/A]\nGPU-ours, [N/A]", 1, False),
        (None, 1, False),
    ],
)
def test_a_gpu_is_shared_if_more_processes_work_on_it_than_ranks(listing, ranks, is_shared, tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "QUERY", ["echo", listing] if listing else [str(tmp_path / "nvidia-smi")])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="ours"))
    monkeypatch.setattr(world, "gather", lambda value: json.loads(json.dumps([value] * ranks)))
    engine = SimpleNamespace(state=SimpleNamespace(device=torch.device("cuda", 0), iteration=0), data_loader=None)
    diagnosis = Diagnosis(tmp_path)
    diagnosis._begin(engine)
    diagnosis.steps = 1
    diagnosis._report(engine, aloud=True)
    assert ("Another job" in json.loads((tmp_path / "diagnosis.json").read_text())["summary"]) == is_shared
