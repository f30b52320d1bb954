"""`rankwise cache`."""

import os
import time

import numpy as np
import pytest

import harness
from harness import command
from rankwise.core.cache.entries import Store
from rankwise.errors import UserError
from rankwise_tools.data.cache import cache

MIB = np.zeros(2**20, np.uint8)


def age(path, days):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.utime(path, (time.time() - days * 86_400,) * 2)
    return path


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    for key, days in {"aa": 0.5, "bb": 3, "cc": 40}.items():
        store.write(key, {"dict": [["name", f"case {key}"]]}, [MIB])
        store.write_note(key, 1)
        age(store.path(key), days)
        age(store.path(key, ".note"), days)
    return store


def keys(store, suffix=".case"):
    return sorted(path.stem for path in store.folder.glob(f"??/*{suffix}"))


def test_list_shows_sizes_and_cases_and_counts_as_no_use(store, capsys):
    cache("list", cache_dir=store.cache_dir, cases=True)
    shown = capsys.readouterr().out
    for text in (str(store.cache_dir), "Cases: 3, 3.0 MiB", "this week: 1, 1.0 MiB", "earlier: 1,", "1.0 MiB  case cc"):
        assert text in shown
    cache("prune", cache_dir=store.cache_dir, older_than_days="2")
    assert keys(store) == keys(store, ".note") == ["aa"]


def test_pruning_by_size_keeps_what_was_used_last(store):
    assert Store(store.cache_dir).read("cc")
    cache("prune", cache_dir=store.cache_dir, max_gb=str(2.5 / 1024))
    assert keys(store) == ["aa", "cc"]


def test_a_long_job_keeps_its_entries_and_notes_young(store):
    assert store.read("aa")
    os.utime(store.path("aa"), ns=(0, store.path("aa").stat().st_mtime_ns))
    assert store.read("aa")
    assert store.read_note("cc")
    cache("prune", cache_dir=store.cache_dir, older_than_days="0.1")
    assert (keys(store), keys(store, ".note")) == (["aa"], ["cc"])


def test_leftovers_go_and_nothing_else(store):
    dead = [age(store.folder / name, 2) for name in ("aa/.1.partial", "aa/aa.lock", "run-dead/ab/ab.case")]
    os.utime(store.folder / "run-dead", (0, 0))
    alive = [age(store.folder / name, 0) for name in ("aa/.2.partial", "bb/bb.lock", "run-alive/ab/ab.case")]
    os.utime(store.folder / "run-alive", (0, 0))
    alive += [age(store.cache_dir / name, 99) for name in ("mine.case", "aa/mine.case", "user-x/aa/aa.case")]
    cache("prune", cache_dir=store.cache_dir)
    assert not any(path.exists() for path in (*dead, store.folder / "run-dead"))
    assert all(path.exists() for path in alive)
    assert (keys(store), keys(store, ".note")) == (["aa", "bb", "cc"], ["aa", "bb"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"action": "clear"}, "no action 'clear'"),
        ({"action": "prune", "older_than": "3"}, "does not take older_than.*--older_than_days"),
        ({"action": "prune", "data": "/scratch", "max_gb": "0"}, "does not take DATA"),
        ({"action": "prune", "max_gb": "-1"}, "--max_gb cannot be"),
        ({"action": "prune", "max_gb": True}, "--max_gb cannot be"),
        ({"action": "list", "max_gb": "0"}, "does not take max_gb"),
        ({"action": "build"}, "No data was given"),
    ],
)
def test_a_wrong_command_removes_nothing(arguments, message, store):
    with pytest.raises(UserError, match=message):
        cache(cache_dir=store.cache_dir, **arguments)
    assert keys(store) == keys(store, ".note") == ["aa", "bb", "cc"]


def test_a_built_cache_is_private_and_serves_any_fold_and_rank_count(dataset, tmp_path):
    folder = tmp_path / "cache"
    assert str(folder) in command("cache", "build", dataset, "--cache_dir", folder).succeed().output
    built = {path: path.stat().st_mtime_ns for path in folder.rglob("*.case")}
    assert len(built) == 10
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.rglob("*")))
    job = harness.train(dataset, tmp_path / "run", cache_dir=folder, fold=3, ranks=2, epochs=1).succeed()
    assert f"in {folder} (0 preprocessed now, 8 reused)" in job.output
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*.case")} == built


def test_pruning_everything_under_a_running_job_changes_no_loss(dataset, reference_run, tmp_path):
    paced = {"+train#handlers": [{"_target_": "parts.Pace", "seconds": 0.05}]}
    job = harness.train(dataset, tmp_path / "run", cache_dir=tmp_path / "cache", overlay=paced).wait_for_step(1)
    removed = 0
    while job.codes == [None]:
        removed += len(keys(Store(tmp_path / "cache")))
        cache("prune", cache_dir=tmp_path / "cache", older_than_days="0")
        time.sleep(0.1)
    assert harness.losses(job.succeed().folder) == harness.losses(reference_run)
    assert removed > 10
