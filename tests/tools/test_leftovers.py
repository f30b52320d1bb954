"""A command that is killed leaves no half-written file for good."""

import multiprocessing
import os
import signal

import pytest

from rankwise_tools import leftovers
from rankwise_tools.convert import workers


def partial(folder):
    return sorted(folder.rglob("*.partial"))


def killed(work, number, suffix):
    """Do `work` in a process that gets the signal when it, or a worker, has all but written a file of that suffix."""

    def run():
        replace, command = os.replace, os.getpid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

        def stop(source, target):
            if str(target).endswith(suffix):
                os.kill(command, number)
                signal.pause()
            replace(source, target)

        os.replace = stop
        work()

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join(60)
    assert process.exitcode == -number


@pytest.mark.parametrize(("number", "left"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_large_file(number, left, tmp_path):
    killed(lambda: leftovers.write(tmp_path / "a.zip", b"a"), number, ".zip")
    assert len(partial(tmp_path)) == left
    leftovers.write(tmp_path / "a.zip", b"a")
    assert not partial(tmp_path)


def test_another_files_is_removed_only_when_it_is_abandoned(tmp_path):
    killed(lambda: leftovers.write(tmp_path / "a.zip", b"a"), signal.SIGKILL, ".zip")
    leftovers.write(tmp_path / "b.zip", b"b")
    (other,) = partial(tmp_path)
    os.utime(other, (0, 0))
    leftovers.write(tmp_path / "b.zip", b"b")
    assert not partial(tmp_path)


@pytest.fixture
def convert(tmp_path):
    pytest.importorskip("nrrd"), pytest.importorskip("pydicom")
    import converting
    import dicom_phantoms

    dicom_phantoms.write_patient(tmp_path / "export")
    return lambda: converting.convert(tmp_path / "export")


def test_sigterm_to_convert(convert, tmp_path):
    killed(convert, signal.SIGTERM, ".nii.gz")
    assert not partial(tmp_path)
    convert().succeed()


def test_a_worker_of_convert_is_killed(convert, tmp_path, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(
        os,
        "replace",
        lambda *paths: signal.raise_signal(signal.SIGKILL) if paths[1].suffix == ".gz" else replace(*paths),
    )
    assert "its process was killed" in convert().text
    assert not partial(tmp_path)


def test_a_worker_whose_parent_is_gone_ends_quietly(capfd):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    ours.close()
    (process := context.Process(target=workers._serve, args=(str, 1, theirs, []))).start()
    process.join(60)
    assert process.exitcode == 0 and not capfd.readouterr().err
