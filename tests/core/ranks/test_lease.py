"""One job holds a folder, for as long as it lives."""

import errno
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from rankwise.core.ranks import lease
from rankwise.errors import UserError

BEAT, SILENCE = 0.05, 2.0
HOLDER = """
import os, pathlib, socket, sys
from rankwise.core.ranks import lease
folder, host, beat, silence = sys.argv[1:]
socket.gethostname = lambda: host
lease.BEAT_SECONDS, lease.SILENCE_SECONDS = float(beat), float(silence)
held = lease.Lease(pathlib.Path(folder), lambda: os._exit(3))
held.acquire()
print("held", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def short_times(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", BEAT)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", SILENCE)


@pytest.fixture
def lost():
    return threading.Event()


@pytest.fixture
def ours(tmp_path, lost):
    held = lease.Lease(tmp_path, lost.set)
    yield held
    held.release()


@pytest.fixture
def other_job(tmp_path):
    """Starts a process that holds `tmp_path`, and exits with 3 if it loses it."""
    started = []

    def start(host):
        words = [sys.executable, "-c", HOLDER, tmp_path, host, str(BEAT), str(lease.SILENCE_SECONDS)]
        started.append(job := subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert job.stdout.readline() == b"held\n"
        return job

    yield start
    for job in started:
        job.kill()
        job.communicate()


def seconds_to_acquire(held):
    began = time.monotonic()
    held.acquire()
    return time.monotonic() - began


def assert_held(folder):
    with pytest.raises(UserError, match=f"is in use by process {os.getpid()} "):
        lease.Lease(folder, lambda: None).acquire()


@pytest.mark.parametrize("host", [socket.gethostname(), "elsewhere"], ids=["this machine", "another"])
def test_a_second_job_is_refused_without_a_long_wait(tmp_path, other_job, monkeypatch, host):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 60.0)
    job, began = other_job(host), time.monotonic()
    with pytest.raises(UserError, match=f"is in use by process {job.pid} on {host}. Wait"):
        lease.Lease(tmp_path, lambda: None).acquire()
    assert time.monotonic() - began < 30


def test_a_dead_job_of_this_machine_is_succeeded_at_once(tmp_path, other_job, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 60.0)
    job, heir = other_job(socket.gethostname()), lease.Lease(tmp_path, lambda: None)
    job.kill()
    job.wait()
    assert seconds_to_acquire(heir) < 30
    heir.release()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("clock", [-3600, 3600])
def test_a_dead_job_of_another_machine_is_succeeded_after_a_silence_whatever_its_clock(ours, other_job, clock):
    job = other_job("elsewhere")
    job.kill()
    job.wait()
    os.utime(ours.path, (time.time() + clock,) * 2)
    assert seconds_to_acquire(ours) >= SILENCE


@pytest.mark.parametrize("heir_has_left", [False, True])
def test_a_suspended_job_that_lost_its_folder_exits(ours, other_job, heir_has_left):
    job = other_job("elsewhere")
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    ours.acquire()
    if heir_has_left:
        ours.release()
    job.send_signal(signal.SIGCONT)
    assert job.wait(30) == 3
    assert ours.path.exists() != heir_has_left


def test_a_suspended_job_that_nobody_replaced_goes_on(ours, other_job):
    job = other_job("elsewhere")
    job.send_signal(signal.SIGSTOP)
    time.sleep(SILENCE + 0.2)
    job.send_signal(signal.SIGCONT)
    with pytest.raises(UserError, match="is in use"):
        ours.acquire()
    assert job.poll() is None


def test_a_deleted_folder_is_a_loss(tmp_path, lost):
    held = lease.Lease(tmp_path / "new/run", lost.set)
    held.acquire()
    held.path.unlink()
    held.path.parent.rmdir()
    assert lost.wait(30)
    held.release()


@pytest.mark.parametrize(("name", "text"), [(".lease/0", '{"pid": 1}'), (".lease.lock", ""), (".lease.lock", "file")])
def test_what_an_earlier_release_or_a_power_cut_left_does_not_block(tmp_path, ours, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    ours.acquire()
    assert_held(tmp_path)


def test_a_forked_worker_does_not_release_it(tmp_path, ours, lost):
    ours.acquire()
    worker = multiprocessing.get_context("fork").Process(target=ours.release)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert_held(tmp_path)
    assert not lost.is_set()


def test_a_forked_worker_does_not_hold_it(tmp_path, ours):
    ours.acquire()
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)
    worker.start()
    ours.release()
    assert list(tmp_path.iterdir()) == [] and worker.is_alive()
    worker.kill()
    worker.join()


def test_another_thread_can_release_it(tmp_path, ours):
    ours.acquire()
    watchdog = threading.Thread(target=ours.release)
    watchdog.start()
    watchdog.join()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("ending", ["released", "lost"])
def test_a_full_disk_is_no_loss_and_the_lease_works_after_it(tmp_path, ours, lost, monkeypatch, ending):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    ours.acquire()
    with monkeypatch.context() as full:
        full.setattr(os, "utime", no_space)
        assert not lost.wait(SILENCE + 0.5)
    assert_held(tmp_path)
    if ending == "released":
        ours.release()
        assert not lost.wait(10 * BEAT) and not ours.path.exists()
    else:
        ours.path.unlink()
        assert lost.wait(30)
