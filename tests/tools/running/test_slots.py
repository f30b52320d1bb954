"""Slots, the queue and the job array, with commands that are not bundles."""

import json
import os
import signal
import subprocess
import sys

import pytest

import harness
from rankwise.errors import UserError
from rankwise_tools.running import scale, slurm
from rankwise_tools.running.jobs import Job, Queue
from rankwise_tools.running.slots import Machine, Slot, divide

CORES = sorted(os.sched_getaffinity(0))
NOTE = """
import json, os, sys, time
began = time.time()
time.sleep(0.3)
place = [os.environ["CUDA_VISIBLE_DEVICES"], sorted(os.sched_getaffinity(0)), os.environ["WORLD_SIZE"]]
open(sys.argv[1] + os.environ["RANK"], "w").write(json.dumps([began, time.time(), *place]))
"""
# Takes a second to save, as a rank might.
STOPPABLE = """
import pathlib, signal, sys, time
def save(*_):
    time.sleep(1)
    pathlib.Path(sys.argv[1], "saved").touch()
    sys.exit(75)
signal.signal(signal.SIGTERM, save)
pathlib.Path(sys.argv[1], "began").touch()
time.sleep(100)
"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *map(str, arguments)]


@pytest.mark.parametrize("gpus", [0, 4, 7, 8])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_slots_are_equal_and_share_nothing(gpus, count):
    slots = divide(Machine([f"GPU-{n}" for n in range(gpus)], range(10, 40)), count)
    for kind, each in (("gpus", gpus // count), ("cores", 30 // count)):
        given = [one for slot in slots for one in getattr(slot, kind)]
        assert len(given) == len(set(given)) == each * count
    assert [slot.ranks for slot in slots] == [max(gpus // count, 1)] * count


def test_hyperthreads_a_quota_and_too_few_gpus():
    machine = Machine(["2", "3", "5", "7"], [0, 4, 1, 5, 2, 6, 3, 7], quota=4)
    first, second = divide(machine, 2)
    assert (str(first), str(second)) == ("GPU 2,3, cores 0-1,4-5, 2 ranks", "GPU 5,7, cores 2-3,6-7, 2 ranks")
    assert second.environment() == {"CUDA_VISIBLE_DEVICES": "5,7", "OMP_NUM_THREADS": "1"}
    with pytest.raises(UserError, match="need 5 GPUs, but there are 4"):
        divide(machine, 5)


def test_jobs_queue_for_their_slots_and_a_failure_stops_no_other(tmp_path, capsys):
    slots = [Slot(["0", "1"], CORES[:1], 2), Slot(["2", "3"], CORES[-1:], 2)]
    jobs = [Job(name, iter([python(NOTE, tmp_path / name)]), tmp_path / f"{name}.log") for name in "abcd"]
    failing = [python("raise SystemExit(3)"), python(NOTE, tmp_path / "never")]
    jobs.insert(2, Job("bad", iter(failing), tmp_path / "bad.log"))
    Queue(slots).run(jobs)
    assert [job.state for job in jobs] == ["finished", "finished", "failed", "finished", "finished"]
    assert "exited with status 3" in capsys.readouterr().out and not (tmp_path / "never0").exists()
    notes = sorted(json.loads((tmp_path / f"{name}1").read_text()) for name in "abcd")
    places = ["0,1", CORES[:1], "2"], ["2,3", CORES[-1:], "2"]
    by_slot = [[note for note in notes if note[2:] == place] for place in places]
    assert all(by_slot) and sum(map(len, by_slot)) == 4
    for own in by_slot:
        times = [time for note in own for time in note[:2]]
        assert times == sorted(times)


def run_queue(folder):
    jobs = [Job(name, iter([python(STOPPABLE, folder)]), folder / f"{name}.log") for name in "ab"]
    Queue([Slot([], CORES, 1)]).run(jobs)
    print([job.state for job in jobs])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_stops_the_jobs_that_run_and_starts_no_other(tmp_path, number):
    queue = harness.start_ranks(run_queue, tmp_path)
    harness.wait_until((tmp_path / "began").exists)
    os.kill(queue.processes[0].pid, number)
    assert "['stopped', 'waiting']" in queue.succeed().output
    assert (tmp_path / "saved").exists()


def test_the_jobs_of_a_killed_queue_save_and_the_next_queue_waits_for_that(tmp_path):
    queue = harness.start_ranks(run_queue, tmp_path)
    harness.wait_until((tmp_path / "began").exists)
    queue.processes[0].kill()
    again = Job("a", iter([python("import sys; open(sys.argv[1])", tmp_path / "saved")]), tmp_path / "a.log")
    Queue([Slot([], CORES, 1)]).run([again])
    assert again.state == "finished"


def test_a_task_of_the_job_array_saves_and_is_requeued_when_its_time_is_up(tmp_path, monkeypatch):
    root = tmp_path / "it's $(touch x) here"
    stand_ins = {
        "python": f'trap "exit 75" USR1; printf "%s\\n" "$@" > {tmp_path}/words; while :; do sleep 0.1; done',
        "scontrol": f'echo "$@" > {tmp_path}/asked',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    text = slurm.script("bundle", root, ["fold_0", "fold_3"], ranks=2, at_once=1, on_gpus=True)
    assert "#SBATCH --array=0-1%1\n" in text and "#SBATCH --gpus-per-node=2\n" in text
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_JOB_ID": "77"}
    task = subprocess.Popen(["bash", "-c", text], env=variables)
    harness.wait_until(lambda: (tmp_path / "words").exists() and "fold_3" in (tmp_path / "words").read_text())
    task.send_signal(signal.SIGUSR1)
    assert task.wait(60) == 75
    assert (tmp_path / "words").read_text().splitlines()[5:] == [str(root), "--nproc", "2", "--job", "fold_3"]
    assert (tmp_path / "asked").read_text() == "requeue 77_1\n"


def test_scale_tries_each_size_alone_and_side_by_side():
    layouts = scale.layouts(8, on_gpus=True)
    alone, together = [(1, n) for n in (1, 2, 3, 4, 8)], [(8, 1), (4, 2), (2, 3), (2, 4)]
    assert [(layout.jobs, layout.ranks) for layout in layouts] == alone + together
    machine = Machine([str(n) for n in range(8)], range(64))
    for layout in layouts:
        slots = scale.slots_for(layout, machine, 8)
        assert [(len(slot.gpus), len(slot.cores)) for slot in slots] == [(layout.ranks, 8 * layout.ranks)] * layout.jobs


@pytest.mark.parametrize(("runs", "words"), [(4, "--slots 2 --nproc 1`, 1.20 times"), (3, "--slots 1 --nproc 2`.")])
def test_scale_counts_the_slots_that_a_last_round_leaves_idle(runs, words):
    results = [scale.Result(1, 1, 1, 10, 2), scale.Result(1, 2, 2, 15, 2), scale.Result(2, 1, 1, 9, 2)]
    one, many = scale.advice(results, runs)
    assert "--nproc 2" in one and words in many
    assert scale.table(results).splitlines()[-1].split() == ["2", "1", "1", "0.222", "18", "1.80", "90%"]
