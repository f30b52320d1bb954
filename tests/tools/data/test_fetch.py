"""`rankwise fetch`, from a server of the test's own."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from monai.apps import DecathlonDataset

import harness
import rankwise_tools
from rankwise import UserError

TASK = "Task04_Hippocampus"


@pytest.fixture
def archive(dataset, tmp_path, monkeypatch):
    shutil.copytree(dataset, tmp_path / "served" / TASK)
    shutil.make_archive(tmp_path / "served" / TASK, "tar", tmp_path / "served", TASK)
    path = tmp_path / "served" / f"{TASK}.tar"
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=path.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(DecathlonDataset, "resource", {TASK: f"http://127.0.0.1:{server.server_port}/{path.name}"})
        monkeypatch.setitem(DecathlonDataset.md5, TASK, hashlib.md5(path.read_bytes()).hexdigest())
        yield path
        server.shutdown()


def test_a_task_arrives_whole_and_only_once(archive, dataset, tmp_path, capsys):
    folder = rankwise_tools.fetch("hippocampus", output_dir=tmp_path / "data")
    assert [*(tmp_path / "data").iterdir()] == [folder] and harness.files_in(folder) == harness.files_in(dataset)
    archive.unlink()
    assert rankwise_tools.fetch(4, tmp_path / "data") == folder
    assert "was there already, with 10 labelled cases" in capsys.readouterr().out
    next(folder.glob("labelsTr/*")).unlink()
    with pytest.raises(UserError, match="not the whole task"):
        rankwise_tools.fetch(TASK, tmp_path / "data")


def test_a_bad_download_leaves_nothing(archive, tmp_path):
    archive.write_bytes(archive.read_bytes()[:-1024])
    with pytest.raises(UserError, match="checksum"):
        rankwise_tools.fetch(TASK, tmp_path / "data")
    archive.unlink()
    with pytest.raises(UserError, match="Cannot download"):
        rankwise_tools.fetch(TASK, tmp_path / "data")
    with pytest.raises(UserError, match=f"no task 'brain'. Give one of {TASK}"):
        rankwise_tools.fetch("brain", tmp_path / "data")
    assert not any((tmp_path / "data").iterdir())
