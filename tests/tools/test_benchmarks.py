"""The benchmarks' arithmetic and their page. The measurements themselves are `make bench`."""

import json
import shutil
import sys
import time

import numpy as np
import psutil
import pytest
import torch

import harness
from benchmarks import gpu, page
from benchmarks.parts import Parts
from benchmarks.sides import meters, stock
from rankwise_tools.data import phantoms

DOCS = harness.ROOT / "docs"


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "performance").mkdir()
    for name in ("performance.md", page.RESULTS):
        shutil.copyfile(DOCS / name, tmp_path / name)
    return tmp_path


def test_the_page_shows_the_recorded_results(docs):
    page.write(docs)
    assert (docs / "performance.md").read_text("utf-8") == (DOCS / "performance.md").read_text("utf-8")


def test_results_fill_their_rows_and_are_held_to_their_machines_targets(docs):
    ours = {"patches_per_second": 1.6, "data_share": 0.03, "precision": "fp32"}
    peer = {"patches_per_second": 1, "without_loader_patches_per_second": 2}
    dynunet = gpu.compare(ours, {"MONAI": peer})
    outrun = gpu.compare({**ours, "data_share": 0.01}, {"MONAI": peer, "compiled": {**peer, "patches_per_second": 1.1}})
    swin = {f"{side}_{what}": 1 for side in ("stock", "rankwise") for what in ("step_seconds", "peak_mib")}
    swin |= {"speedup": 1.6, "memory_ratio": 0.4}
    cpu = {**page.read_results(docs)["node_memory"]["machine"], "gpu": None, "native_bf16": False}
    results = {
        "dynunet_training": {"machine": cpu, "result": {**dynunet, "speedup": 2.2}},
        "swin_step": {"machine": cpu, "result": swin},
        "gpu": {"machine": {**cpu, "gpu": "a test's GPU"}, "result": {"dynunet": dynunet, "swin": outrun}},
        "dice_rankwise": {"machine": cpu, "result": [{"seconds": 90, "steps": 500, "dice": 0.5}]},
    }
    (docs / page.RESULTS).write_text(json.dumps(results))
    page.write(docs)
    text = (docs / "performance.md").read_text("utf-8").partition(page.END)[0]

    def verdicts(*starts):
        return [line.split("|")[-2].strip() for line in text.splitlines() if line.startswith(starts)]

    assert verdicts("| DynUNet", "| Swin") == ["met", "**missed**", "met"]
    assert verdicts("| On a GPU") == ["met", "", "**missed**", "**missed**", "", "met"]
    assert "a test's GPU" in text and "| `loader` | not measured" in text and "| 90 | 500 | 0.5000 |" in text
    assert all((docs / "performance" / name).exists() for name in ("ratios.svg", "dice.svg"))


def test_a_page_without_markers_is_left_alone(docs):
    (docs / "performance.md").write_text("My own notes")
    with pytest.raises(SystemExit, match="needs the lines"):
        page.write(docs)
    assert (docs / "performance.md").read_text() == "My own notes"


def test_warm_up_steps_do_not_count():
    assert meters.training_rate([100, 150, 151, 152, 154], batch=4) == 3


def test_a_timed_schedule_decays_to_the_end_of_its_budget(monkeypatch):
    now, kept, shares = [20.0], [], []
    monkeypatch.setattr(meters, "time", type("Clock", (), {"time": lambda: now[0]}))
    for share in meters.timed_schedule(0, 100, 2, lambda: "weights", kept):
        shares.append(share)
        now[0] += 20
    assert shares == pytest.approx([1, 0.75**0.9, 0.5**0.9, 0.25**0.9])
    assert kept == [(60, 2, "weights"), (100, 4, "weights")]


def test_dice_is_averaged_over_cases_and_classes():
    truth = np.array([0, 1, 1, 2])
    assert meters.mean_dice([(truth, truth), (np.array([0, 1, 0, 0]), truth)], 3) == pytest.approx((2 + 2 / 3) / 4)


def test_the_plain_script_is_scored_at_the_spacing_that_it_trains_at(tmp_path, monkeypatch):
    volume = np.ones((16, 16, 16), np.uint8)
    for name in ("imagesTr/a_0000", "imagesTr/b_0000", "labelsTr/a", "labelsTr/b"):
        phantoms.save(tmp_path / f"{name}.nii.gz", volume, np.diag([2.0, 2, 8, 1]))
    task = {"raw": tmp_path, "channels": 1, "classes": 2, "batch": 1, "filters": [2] * 4, "patch": [16] * 3}
    shapes = []
    monkeypatch.setattr(stock, "set_determinism", lambda seed: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(stock, "_predict", lambda _, image, __: shapes.append(image.shape[2:]) or torch.ones(1))
    stock.dice_curve(task | {"spacing": [2, 2, 8]}, ["b"], time.time(), 0, 1, {"lr": 0.1})
    assert shapes == [volume.shape]


def test_each_part_is_recorded_as_it_ends_and_leaves_no_process(tmp_path):
    parts, partial, child = Parts(tmp_path / "out", tmp_path), tmp_path / "partial.json", tmp_path / "child"

    def run(name, code, seconds=60, result=None):
        parts.run(name, [sys.executable, "-c", code], time.monotonic() + seconds, result)
        return json.loads((tmp_path / "out/results.json").read_text())["parts"][name]

    broken = run("broken", f"print('[1]', file=open({str(partial)!r}, 'w')); exit('the cause')", result=partial)
    assert (broken["outcome"], broken["result"], broken["last_line"]) == ("failed", [1], "the cause")
    assert run("hung", "import time; time.sleep(600)", seconds=0.3)["outcome"] == "out of time"
    assert run("late", "pass", seconds=0)["outcome"] == "not started"
    untidy = f"import subprocess; print(subprocess.Popen(['sleep', '600']).pid, file=open({str(child)!r}, 'w'))"
    assert run("untidy", untidy)["outcome"] == "passed"
    pid = int(child.read_text())
    harness.wait_until(lambda: all(harness.is_gone(p) for p in psutil.process_iter() if p.pid == pid))
    assert "broken\nthe cause" in (tmp_path / "out/log.txt").read_text()
