"""The benchmarks' arithmetic and their page. The measurements themselves are `make bench`."""

import json
import shutil

import numpy as np
import pytest

import harness
from benchmarks import page
from benchmarks.sides import meters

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
    ours = {"patches_per_second": 1.6, "data_share": 0.03}
    dynunet = {"rankwise": ours, "peers": {"MONAI": {"patches_per_second": 1}}, "speedup": 1.6}
    swin = {f"{side}_{what}": 1 for side in ("stock", "rankwise") for what in ("step_seconds", "peak_mib")}
    swin |= {"speedup": 1.6, "memory_ratio": 0.4}
    cpu = {**page.read_results(docs)["node_memory"]["machine"], "gpu": None, "native_bf16": False}
    results = {
        "dynunet_training": {"machine": cpu, "result": dynunet},
        "swin_step": {"machine": cpu, "result": swin},
        "gpu": {"machine": {**cpu, "gpu": "a test's GPU"}, "result": {"dynunet": dynunet, "swin": swin}},
        "dice_rankwise": {"machine": cpu, "result": [{"seconds": 90, "steps": 500, "dice": 0.5}]},
    }
    (docs / page.RESULTS).write_text(json.dumps(results))
    page.write(docs)
    text = (docs / "performance.md").read_text("utf-8")

    def verdicts(*starts):
        return [line.split("|")[-2].strip() for line in text.splitlines() if line.startswith(starts)]

    assert verdicts("| DynUNet", "| Swin") == ["met", "**missed**", "met"]
    assert verdicts("| On a GPU") == ["met", "**missed**", "met", ""]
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
