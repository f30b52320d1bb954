"""A run goes on with its saved plan, and an edit to what that was made from is named."""

import json
import shutil
from dataclasses import FrozenInstanceError, replace

import pytest

import harness
import rankwise
from rankwise import NnUNetRules, Plan, SwinRules, UserError

WINDOW = {"scheme": "window", "low": 0, "high": 1}


def unet_rules(options):
    return NnUNetRules(options, "dynunet_ddp")


def swin_rules(spacing):
    return lambda options: SwinRules(options, "mine", "rankwise.SwinUNETR", "RAS", spacing, WINDOW, [32] * 3, {})


def prepared(data, run, rules=unet_rules, **flags):
    options = rankwise.read_options(dataset_dir=str(data), output_dir=str(run), **flags)
    planner = rankwise.Planner(options, rankwise.Data(options), rules(options), "train")
    planner.prepare()
    return planner.plan()


def begin(data, run, step=7, **flags):
    """What a stopped run has left. Its `network_def` and `preprocessing` were edited."""
    plan = prepared(data, run, **flags)
    for folder in ("models", "checkpoints"):
        (run / folder).mkdir()
    replace(plan, network={"_target_": "mine.Net"}, chain=[{"_target_": "mine.Step"}]).save(run / "models/plan.json")
    (run / f"checkpoints/step_{step:09d}.pt").touch()
    return plan


def change_the_planner(monkeypatch):
    usual = NnUNetRules.from_data
    monkeypatch.setattr(NnUNetRules, "from_data", lambda *given: replace(usual(*given), spacing=[2.0] * 3))


def test_a_plan_is_frozen(dataset, tmp_path):
    plan = prepared(dataset, tmp_path)
    before = plan.to_json()
    with pytest.raises(FrozenInstanceError):
        plan.patch_size = [8, 8, 8]
    changed = plan.with_options({"patch_size": [8, 8, 8], "mirror_axes": "auto"}).with_network(dropout=0.1)
    assert (changed.patch_size, changed.mirror_axes, changed.network["dropout"]) == ([8, 8, 8], [0, 1, 2], 0.1)
    assert plan.to_json() == before


def test_a_change_in_the_planner_does_not_reach_a_run_that_has_begun(dataset, tmp_path, monkeypatch):
    plan = begin(dataset, tmp_path)
    change_the_planner(monkeypatch)
    assert prepared(dataset, tmp_path) == plan
    assert prepared(dataset, tmp_path, resume="never").spacing == [2.0] * 3 != plan.spacing


def test_a_run_without_a_step_is_planned_again(dataset, tmp_path):
    begin(dataset, tmp_path, step=0)
    assert prepared(dataset, tmp_path, patch_size=8).patch_size == [8, 8, 8]


def test_an_option_may_spell_out_what_was_planned(dataset, tmp_path):
    plan = begin(dataset, tmp_path)
    assert prepared(dataset, tmp_path, patch_size=plan.patch_size, global_batch_size=plan.global_batch_size) == plan


@pytest.mark.parametrize(
    ("before", "now", "named"),
    [
        ({}, {"gpu_memory_gb": 4}, "gpu_memory_gb was 8 and is now 4"),
        ({}, {"preset": "2d"}, 'preset was null and is now "2d"'),
        ({}, {"quick_plan": True}, "quick_plan was false and is now true"),
        ({}, {"modality": "CT"}, "modality was null"),
        ({}, {"mirror_axes": [0]}, 'mirror_axes was "auto" and is now [0]'),
        ({"patch_size": 8}, {}, 'patch_size was [8, 8, 8] and is now "auto"'),
        ({}, {"rules": swin_rules(None)}, 'rules was "NnUNetRules" and is now "SwinRules"'),
        ({"rules": swin_rules(None)}, {"rules": swin_rules([2, 2, 2])}, "rules#spacing was null and is now [2, 2, 2]"),
        ({"rules": swin_rules(None)}, {"rules": swin_rules(None), "feature_size": 12}, "feature_size was 48"),
    ],
)
def test_an_edit_to_planning_is_named(dataset, tmp_path, before, now, named):
    begin(dataset, tmp_path, **before)
    with pytest.raises(UserError, match="Cannot continue") as caught:
        prepared(dataset, tmp_path, **now)
    assert named in str(caught.value)


def test_a_plan_file_is_read_again_and_cannot_be_left_out(dataset, tmp_path):
    plan = replace(prepared(dataset, tmp_path), spacing=[2.0] * 3)
    plan.save(file := tmp_path / "mine.json")
    begin(dataset, tmp_path, plan=str(file))
    replace(plan, spacing=[3.0] * 3).save(file)
    assert prepared(dataset, tmp_path, plan=str(file)).spacing == [3.0] * 3  # which the checkpoint then refuses
    with pytest.raises(UserError, match=r'plan was "mine\.json" and is now null'):
        prepared(dataset, tmp_path)


@pytest.mark.parametrize(("old", "new", "named"), [("lesion", "cyst", "labels was"), ("MR", "CT", "channels was")])
def test_a_renamed_class_or_channel_is_named(dataset, tmp_path, old, new, named):
    data = shutil.copytree(dataset, tmp_path / "data")
    begin(data, tmp_path)
    (data / "dataset.json").write_text((data / "dataset.json").read_text().replace(old, new))
    with pytest.raises(UserError, match=named):
        prepared(data, tmp_path)


@pytest.mark.parametrize("change", [{"network_def#filters": [4, 4, 4, 4, 4, 4]}, {"network_def#dropout": 0.1}])
def test_an_edit_to_the_network_is_named(dataset, reference_run, tmp_path, change):
    run = shutil.copytree(reference_run, tmp_path / "run")
    error = harness.train(dataset, run, overlay=change).wait().error
    assert "Cannot continue" in error and next(iter(change)).removeprefix("network_def") in error


def test_an_overlay_of_preprocessing_that_is_left_out_is_named(dataset, tmp_path):
    harness.train(dataset, tmp_path, overlay={"preprocessing#transforms#0#crop": False}, epochs=1).succeed()
    assert "crop was false and is now true" in harness.train(dataset, tmp_path).wait().error


def test_check_plans_from_the_data_whatever_run_is_in_the_folder(dataset, reference_run, tmp_path):
    harness.command("check", dataset, "--output_dir", reference_run, "--output", tmp_path / "plan.json").succeed()
    plan = Plan.load(tmp_path / "plan.json")
    assert plan.global_batch_size != json.loads((reference_run / "models/plan.json").read_text())["global_batch_size"]
