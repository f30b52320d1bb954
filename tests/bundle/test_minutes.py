"""`minutes`. Where a choice is checked, the trials really run, but their times are replaced by known ones."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest

import harness
from harness import losses
from rankwise import Predictor
from rankwise.segmentation.plan.budget import Cost, schedule
from rankwise_tools.arguments import as_flags
from rankwise_tools.data import phantoms
from rankwise_tools.sharing.recipe import caution
from rankwise_tools.sharing.trained import find_models


def test_a_schedule_fills_its_time_and_keeps_what_is_given():
    draw = random.Random(0)
    for _ in range(2000):
        step, seconds = 10 ** draw.uniform(-2, 1), 10 ** draw.uniform(2, 4.5)
        cost = Cost(step, seconds * draw.uniform(0, 0.2) ** 2)
        if cost.steps(seconds) < 400:
            continue
        given = {name: draw.randint(10, 20) for name in (draw.choice(["epochs", "steps_per_epoch", None]),) if name}
        given |= {"val_interval": draw.randint(5, 30)} if draw.random() < 0.3 else {}
        fitted = schedule(cost, seconds, 10**9, given, 1)
        validations = math.ceil(fitted["epochs"] / fitted["val_interval"])
        taken = fitted["epochs"] * fitted["steps_per_epoch"] * step + validations * cost.validation
        assert 0.9 * seconds < taken <= 1.001 * seconds and fitted.items() >= given.items()


def test_a_schedule_is_no_longer_than_the_recipes_and_has_room_for_batch_scale():
    assert schedule(Cost(0.1, 1), 10**6, 5000, {}, 1) == {"epochs": 50, "steps_per_epoch": 100, "val_interval": 13}
    assert schedule(Cost(1, 50), 150, 5000, {}, 4) == {"epochs": 25, "steps_per_epoch": 4, "val_interval": 25}


def with_known_times(words, step_seconds):
    """A step of each recipe takes three times as long as one of the recipe before it."""
    from rankwise.bundle import minutes, trial

    estimate, time_steps, tried = trial.estimate, trial.time_steps, {}

    def known(config, _):
        time_steps(config, 0)
        return tried.setdefault(config.get_parsed_content("options").gpu_memory_gb, step_seconds * 3 ** len(tried))

    trial.time_steps, trial.estimate = known, lambda *given: replace(estimate(*given), validation=1, caching=0)
    minutes.Fitting._passed = lambda _: 0
    harness.bundle_main(words)


def fitted(data, output, step_seconds, bundle="dynunet_ddp", ranks=1, overlay=None, **flags):
    files = harness.configs(bundle=bundle, overlay=overlay)
    flags = {"dataset_dir": data, "output_dir": output, "precision": "fp32", **flags}
    words = ["run", f"--config_file={files!r}", *as_flags(flags)]
    return replace(harness.start_ranks(with_known_times, words, step_seconds, ranks=ranks), folder=output).wait()


def plan_of(run):
    return json.loads((run / "models/plan.json").read_text())


def options_of(run):
    return json.loads((run / "run.json").read_text())["options"]


NARROW = harness.TINY_NETWORK | {"patch_size": [16, 16, 16]}


def test_a_fitted_run_is_the_same_after_a_resume_and_on_two_ranks(dataset, tmp_path):
    stop = harness.mishap("SIGTERM", 7, tmp_path)
    first = fitted(dataset, tmp_path / "first", 0.5, minutes=1.2, overlay=NARROW | stop, **{"optimizer#eps": 1e-6})
    assert len(losses(first.folder)) == 7, first.output  # so no trial has met the user's handler
    budget = plan_of(first.folder)["budget"]
    assert budget == {"minutes": 1.2, "recipe": "tiny", "epochs": 62, "steps_per_epoch": 2, "val_interval": 21}
    assert f"the tiny recipe, with spacing {plan_of(first.folder)['spacing']}, patch [16, 16, 16]" in first.output
    optimizer = json.loads((first.folder / "run.json").read_text())["config"]["optimizer"]
    assert (optimizer["eps"], optimizer["betas"]) == (1e-6, [0.9, 0.95])

    def again(name, **flags):
        (tmp_path / "struck").unlink(missing_ok=True)
        flags |= {
            "optimizer#eps": 1e-6,
            "precision": "fp32",
            "overlay": NARROW | harness.mishap("SIGTERM", 9, tmp_path),
        }
        return harness.start("train", dataset, tmp_path / name, **flags).wait()

    assert "minutes was 1.2 and is now 5" in again("first", minutes=5).error
    resumed, other = again("first", minutes=1.2), again("other", plan=first.folder / "models/plan.json", ranks=2)
    assert "Resuming after step 7" in resumed.output and "Timing" not in resumed.output + other.output
    assert len(losses(resumed.folder)) == 9 and plan_of(other.folder)["budget"] == budget
    assert losses(other.folder) == pytest.approx(losses(resumed.folder), rel=1e-3)


@pytest.mark.parametrize(("minutes", "recipe"), [(60, "small"), (10**6, "full")])
def test_more_time_buys_a_costlier_recipe(dataset, tmp_path, minutes, recipe):
    stop = harness.mishap("SIGTERM", 1, tmp_path)
    run = fitted(dataset, tmp_path / "run", 1, minutes=minutes, overlay=NARROW | stop)
    options = options_of(run.folder)
    assert plan_of(run.folder)["budget"]["recipe"] == recipe, run.output
    if recipe == "full":
        assert (options["epochs"], options["steps_per_epoch"], options["learning_rate"]) == (1000, 250, 0.01)
    else:
        assert 0.95 * 3600 < 3 * options["epochs"] * options["steps_per_epoch"] < 3600


@pytest.mark.parametrize(
    ("minutes", "recipe", "scale"), [(70, "tiny", 2), pytest.param(10**6, "full", 1, marks=pytest.mark.slow)]
)
def test_spare_ranks_enlarge_the_batch_and_its_plan_does_so_on_one(dataset, tmp_path, minutes, recipe, scale):
    def stopping(name):
        (tmp_path / name).mkdir()
        return {"overlay": NARROW | harness.mishap("SIGTERM", 3, tmp_path / name), "global_batch_size": 1}

    two = fitted(dataset, tmp_path / "two", 1, ranks=2, minutes=minutes, **stopping("first"))
    assert plan_of(two.folder)["budget"]["recipe"] == recipe, two.output  # 1,000 steps of `small` need 100 minutes
    flags = {"plan": two.folder / "models/plan.json", "precision": "fp32", **stopping("second")}
    one = harness.start("train", dataset, tmp_path / "one", **flags).wait()
    assert options_of(one.folder)["batch_scale"] == options_of(two.folder)["batch_scale"] == scale
    assert losses(one.folder)[:3] == pytest.approx(losses(two.folder)[:3], rel=1e-3) and len(losses(one.folder)) >= 3


@pytest.mark.parametrize("own", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["DynUNet", "the user's"])
def test_only_the_planned_network_is_strided_and_it_predicts_on_the_scans_grid(tmp_path, own):
    for index in range(5):
        image, label = phantoms.organ(index, (80, 80, 80))
        for folder, array in (("imagesTr", image), ("labelsTr", (label > 0).astype(np.uint8))):
            phantoms.save(tmp_path / f"data/{folder}/c{index}.nii", array, np.eye(4))
    network = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 2}
    overlay = {"network_def": network | {"channels": [4, 8], "strides": [2]}} if own else harness.TINY_NETWORK
    flags = {"epochs": 1, "steps_per_epoch": 40, "gpu_memory_gb": 0.1, "overlay": overlay}
    run = fitted(tmp_path / "data", tmp_path / "run", 1, minutes=1, **flags).succeed().folder
    predictor = Predictor.load(run)
    assert (predictor.plan.network["_target_"] == "rankwise.StridedDynUNet") != own
    assert (max(predictor.plan.spacing) < 1.5) != own
    mask = np.asarray(predictor.predict(tmp_path / "data/imagesTr/c4.nii").dataobj) > 0
    assert own or 2 * (mask & (label > 0)).sum() / (mask.sum() + (label > 0).sum()) > 0.8


def test_too_little_time_is_refused_with_enough(dataset, tmp_path):
    job = fitted(dataset, tmp_path / "run", 6, minutes=2, overlay=NARROW)
    assert "100 steps 600 s" in job.error and "--minutes 12.8 or more" in job.error and not losses(job.folder)


def test_doubts_about_the_data_are_told_and_a_given_plan_wins(dataset, reference_run, tmp_path):
    split, plan = tmp_path / "split.json", tmp_path / "plan.json"
    split.write_text(json.dumps([{"train": ["case_000", "case_001", "case_002"], "val": ["case_003"]}]))
    own = {"global_batch_size": 3, "mirror_axes": [1]}
    plan.write_text(json.dumps(plan_of(reference_run) | own))
    flags = {"plan": plan, "epochs": 1, "steps_per_epoch": 1, "overlay": harness.TINY_NETWORK}
    run = fitted(dataset, tmp_path / "run", 20, minutes=1, split=split, **flags).succeed()
    assert run.output.count("6 cases are in no fold") == 1
    assert plan_of(run.folder)["budget"]["recipe"] == "tiny" and plan_of(run.folder).items() >= own.items()
    assert "fitted to --minutes 1" in caution(find_models(str(run.folder), False)[0])


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["swin_unetr_btcv", "swin_unetr_pretrain"])
def test_swin_bundles_take_minutes_too(dataset, tmp_path, bundle):
    data = dataset / "imagesTr" if "pretrain" in bundle else dataset
    small = {"patch_size": "64,32,32", "epochs": 1, "steps_per_epoch": 2, "global_batch_size": 2}
    run = fitted(data, tmp_path / "run", 20, bundle, minutes=1, **small).succeed().folder
    assert plan_of(run)["budget"]["recipe"] == "small" and plan_of(run)["network"]["feature_size"] == 12
    assert len(losses(run)) == 2
