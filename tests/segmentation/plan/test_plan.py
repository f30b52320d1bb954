import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import harness
from rankwise.bundle.options import read_options
from rankwise.errors import UserError
from rankwise.segmentation.data.data import Data, Inspection
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.survey import QUANTILE_LEVELS, Record
from rankwise.segmentation.plan.build import build_network
from rankwise.segmentation.plan.nnunet import NnUNetRules, normalization, pooled_intensity
from rankwise.segmentation.plan.plan import Plan

GEOMETRIES = json.loads((harness.TESTS / "nnunet_plans.json").read_text())


def statistics(values):
    return {"mean": values.mean(), "variance": values.var(), "quantiles": np.quantile(values, QUANTILE_LEVELS)}


def plan_for(geometry, **options):
    intensity = [statistics(np.arange(100.0))] * len(geometry["channels"])
    cases = enumerate(geometry["cases"] * geometry["copies"])
    records = {str(index): Record(shape, shape, spacing, intensity, True, 0, "") for index, (spacing, shape) in cases}
    labels = Labels.of_dataset({}, range(geometry["classes"] + 1))
    return NnUNetRules(read_options(**options), "test").from_data(Inspection(records, [], geometry["channels"], labels))


@pytest.mark.parametrize("name", GEOMETRIES)
def test_plans_agree_with_nnunet(name):
    plan, theirs = plan_for(GEOMETRIES[name]), dict(GEOMETRIES[name]["nnunet"])
    assert plan.spacing == pytest.approx(theirs.pop("spacing"), rel=1e-5)
    ours = {**vars(plan), **plan.network}
    assert {key: ours[key] for key in theirs} == theirs


def test_thick_slices_are_turned_in_their_plane_only():
    assert [plan_for(GEOMETRIES[name]).thick_axis for name in ("prostate", "sagittal slices", "brats")] == [2, 0, None]


def test_less_memory_gives_a_smaller_patch_and_a_tiny_case_still_a_network():
    small, usual = (np.prod(plan_for(GEOMETRIES["brats"], gpu_memory_gb=gb).patch_size) for gb in (1, 8))
    assert usual / 12 < small < usual / 6
    tiny = plan_for({"channels": ["MRI"], "classes": 1, "copies": 5, "cases": [[[1, 1, 1], [6, 8, 8]]]})
    assert len(build_network(tiny).strides) == 3


def test_ct_statistics_are_those_of_the_pooled_foreground():
    random = np.random.default_rng(0)
    cases = [random.normal(random.uniform(0, 200), random.uniform(10, 80), 50_000) for _ in range(30)]
    pooled = np.concatenate(cases)
    low, high = np.percentile(pooled, [0.5, 99.5])
    expected = {"low": low, "high": high, "mean": pooled.mean(), "std": pooled.std()}
    assert pooled_intensity([statistics(case) for case in cases]) == pytest.approx(expected, abs=0.5)


def test_normalisation_goes_by_channel_name_and_by_how_much_is_cropped():
    def schemes(cropped):
        record = Record([10] * 3, cropped, [1.0] * 3, [statistics(np.arange(9.0))] * 3, True, 0, "")
        return [rule["scheme"] for rule in normalization(["Ct", "T2", "noNorm"], [record])]

    assert schemes([10, 10, 8]) == ["ct", "zscore", "none"]
    assert schemes([10, 10, 7]) == ["ct", "masked_zscore", "none"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"format_version": 4}, "newer rankwise"),
        ({"spacing": [1, 0, 1]}, "spacing"),
        ({"pach_size": [8, 8, 8]}, "Did you mean patch_size"),
        ({"channels": ["a", "b"]}, "one entry for each"),
        ({"normalization": [{"scheme": "ct"}]}, "needs low, high"),
    ],
)
def test_a_badly_edited_plan_is_refused(tmp_path, change, named):
    (tmp_path / "plan.json").write_text(json.dumps(plan_for(GEOMETRIES["heart"]).to_json() | change))
    with pytest.raises(UserError, match=named):
        Plan.load(tmp_path / "plan.json")


def test_a_plan_reads_back_as_it_was_saved(tmp_path):
    plan = plan_for({**GEOMETRIES["abdominal CT"], "channels": ["[\n1, 2]"]})
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan


def test_a_plan_can_call_nothing_but_a_network(tmp_path):
    plan = replace(plan_for(GEOMETRIES["heart"]), network={"_target_": "os.mkdir", "path": str(tmp_path / "made")})
    with pytest.raises(UserError, match="not an importable"):
        build_network(plan)
    assert not (tmp_path / "made").exists()


def test_an_edited_plan_is_followed(dataset, reference_run, tmp_path):
    plan = Plan.load(shutil.copy(reference_run / "models/plan.json", tmp_path / "plan.json"))
    replace(plan, spacing=[2.0, 2.0, 1.0], patch_size=[8, 16, 16]).save(tmp_path / "plan.json")
    harness.train(dataset, tmp_path / "run", plan=tmp_path / "plan.json", epochs=1).succeed()
    used = Plan.load(tmp_path / "run/models/plan.json")
    assert (used.spacing, used.patch_size) == ([2, 2, 1], [8, 16, 16])


@pytest.mark.real_data
def test_the_default_plan_for_hippocampus(real_data):
    options = read_options(dataset_dir=real_data / "Task04_Hippocampus")
    plan = NnUNetRules(options, "test").from_data(Data(options).checked)
    assert (plan.spacing, plan.patch_size, plan.network["filters"]) == ([1, 1, 1], [40, 56, 40], [32, 64, 128, 256])
