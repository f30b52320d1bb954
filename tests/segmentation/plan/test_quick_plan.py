"""`quick_plan` trades resolution for field of view, by what the data can spare."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

import harness
from rankwise import Predictor, build_network
from rankwise.bundle.options import read_options
from rankwise.segmentation.data import images, survey
from rankwise.segmentation.data.data import Inspection
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.plan import quick
from rankwise.segmentation.plan.nnunet import NnUNetRules
from rankwise_tools.data import phantoms
from segmentation.plan.test_plan import statistics


def record(shape, spacing, thickness_mm):
    """With one class, a cube."""
    sides = np.maximum(np.round(np.divide(thickness_mm, spacing)), 1).astype(int)
    labelled = {
        "label_values": [0, 1],
        "label_voxels": [0, sides.prod()],
        "label_runs": [[0] * 3, sides.prod() // sides],
    }
    return survey.Record(shape, shape, spacing, [statistics(np.arange(9.0))], True, 0, "", **labelled)


def plan(case, classes=2, **options):
    found = Inspection({"a": case, "b": case}, [], ["MR"], Labels.of_dataset({}, range(classes)))
    return NnUNetRules(read_options(gpu_memory_gb=0.5, **options), "test").from_data(found)


def share(case, planned):
    return np.prod(planned.patch_size) * np.prod(planned.spacing) / np.prod(np.multiply(case.shape, case.spacing))


def test_a_case_that_a_patch_holds_keeps_its_plan():
    case = record([36, 50, 35], [1.0] * 3, 20)
    assert plan(case, quick_plan=True, strided=True) == plan(case).with_network(res_block=True)


def test_thick_slices_stay_and_pixels_grow_until_the_patch_sees_most_of_the_case():
    case = record([220, 256, 9], [1.5, 1.5, 10.0], 30)
    fine, coarse = plan(case), plan(case, quick_plan=True)
    assert coarse.spacing[2] == 10 and coarse.spacing[0] == coarse.spacing[1] > 2
    assert share(case, fine) < 0.3 and 0.6 < share(case, coarse) < 1


def test_a_flat_patch_is_convolved_within_its_slices_at_first():
    planned = plan(record([220, 256, 9], [1.5, 1.5, 10.0], 30), quick_plan=True)
    assert [kernel[2] for kernel in planned.network["kernel_size"]] == [1, 1, 1, 3, 3] and planned.batch_dice


@pytest.mark.parametrize("thickness", [2, 30], ids=["at its own spacing", "made coarser"])
def test_only_dynunet_gets_residual_blocks_and_a_stride(thickness):
    case = record([200] * 3, [1.0] * 3, thickness)
    assert plan(case, quick_plan=True).network["res_block"] is True
    for other in (plan(case, strided=True), plan(case, quick_plan=True, strided=True, preset="resenc_m")):
        assert "res_block" not in other.network and other.network["strides"][0] == [1, 1, 1]


@pytest.mark.parametrize(
    ("shape", "spacing", "classes", "stride"),
    [
        ([200] * 3, [1.0] * 3, 2, [2, 2, 2]),
        ([256, 256, 35], [1.25, 1.25, 7.7], 5, [2, 2, 1]),
        ([400, 400, 200], [0.5, 0.5, 1.0], 14, [2, 2, 1]),
        ([200] * 3, [1.0] * 3, 33, [1, 1, 1]),
    ],
    ids=["coarsened all round", "thick slices", "many classes", "too many"],
)
def test_a_strided_plan_sees_the_same_in_finer_voxels(shape, spacing, classes, stride):
    case = record(shape, spacing, 40)
    coarse, fine = (plan(case, classes, quick_plan=True, strided=strided) for strided in (False, True))
    assert fine.network["strides"] == [stride, *coarse.network["strides"][1:]]
    assert np.divide(fine.patch_size, stride).tolist() == coarse.patch_size
    assert np.multiply(fine.spacing, stride) == pytest.approx(coarse.spacing, rel=1e-5)


def test_slices_that_hardly_grow_are_not_resampled_for_a_strided_network():
    case = record([256, 256, 35], [1.25, 1.25, 7.7], 40)
    coarse = replace(plan(case, quick_plan=True), spacing=[7.0, 7.0, 8.2])
    assert quick.strided(coarse, [case]).spacing == [3.5, 3.5, 7.7]


def test_a_patch_or_weights_of_the_users_get_no_stride_unless_they_have_one(tmp_path):
    case, options = record([200] * 3, [1.0] * 3, 30), {"quick_plan": True, "pretrained": str(tmp_path / "model.pt")}
    plain, strided = (plan(case, quick_plan=True, strided=strided) for strided in (False, True))
    assert plan(case, quick_plan=True, strided=True, patch_size=32).network["strides"][0] == [1, 1, 1]
    for source in (plain, strided):
        source.save(tmp_path / "plan.json")
        assert plan(case, strided=source is plain, **options) == source


@pytest.mark.parametrize(
    ("side", "cases", "quick_plan", "width", "probability"),
    [
        (200, 100, True, 16, 0),
        (200, 99, True, 16, 0.2),
        (200, 5, True, 16, 0.2 * 3),
        (32, 100, True, 8, 0.2),
        (200, 100, False, 8, 0.2),
    ],
    ids=["many large cases", "fewer", "very few", "small ones", "a run that began without it"],
)
def test_the_quick_recipe_follows_the_plan(side, cases, quick_plan, width, probability):
    config = ConfigParser.load_config_files(harness.configs(quick=True))
    config["options"] = read_options(quick_plan=quick_plan)
    planned = plan(case := record([side] * 3, [1.0] * 3, 20), quick_plan=quick_plan)
    config["active_plan"] = replace(planned, quick=quick.choices(planned, [case] * cases, 2400) if quick_plan else None)
    value = ConfigParser(config).get_parsed_content
    assert value("network_def#filters")[0] == width
    assert value("patch_transforms#0#rotation_prob") == value("patch_transforms#0#scale_prob") == probability
    assert value("device_transforms#0#transforms#1#prob") == pytest.approx(0.75 * probability)
    assert len(value("device_transforms#0#transforms")) == (3 if probability > 0.2 else 2)  # the third adds blobs
    assert value("optimizer#_target_") == ("rankwise.Muon" if quick_plan else "torch.optim.AdamW")
    assert value("patch_transforms#0").in_plane_degrees == (15 if quick_plan else 180)


@pytest.mark.parametrize(
    ("side", "thickness", "expected"),
    [(100, 10, 2), (400, 9, 3), (400, 2, 1)],
    ids=["five voxels across", "three, while the patch sees next to nothing", "never finer than the data"],
)
def test_the_thinnest_class_limits_the_spacing(side, thickness, expected):
    assert quick.spacing([record([side] * 3, [1.0] * 3, thickness)], 40**3) == pytest.approx([expected] * 3)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(("thickness", "is_sparse"), [(20, True), (24, False)], ids=["0.8% of a case", "1.4%"])
def test_sparse_labels_start_unlikely_and_get_dice_over_the_batch(thickness, is_sparse, strided):
    case = record([100] * 3, [1.0] * 3, thickness)
    planned = plan(case, 3, quick_plan=True, strided=strided)
    planned = replace(planned, quick=quick.choices(planned, [case], 2400))
    assert planned.batch_dice == is_sparse and (planned.network["_target_"] == quick.STRIDED) == strided
    regions = replace(planned, labels=Labels.of_brats("brats2021"))
    for one, first in ((planned, 0), (regions, -5)):
        heads = build_network(one, filters=[2] * 8)(torch.zeros(1, 1, *one.patch_size))
        biases = [head.detach().mean((0, 2, 3, 4)).tolist() for head in heads]
        assert len(heads) > 1 and biases == [pytest.approx([first, -5, -5] if is_sparse else [0] * 3)] * len(heads)


def test_a_2d_network_only_has_to_see_its_slice():
    planned = plan(record([200, 200, 100], [1.0, 1.0, 3.0], 40), quick_plan=True, preset="2d")
    assert planned.spacing == [1, 1, None]


def test_the_survey_measures_thickness_and_blank_margins(tmp_path):
    image, label = np.full((20, 30, 12), -1024, np.int16), np.zeros((20, 30, 12), np.uint8)
    image[2:18, 5:25, 1:] = 40
    label[3:7, 6:16, 2:5] = label[9:15, 6:16, 2:5] = 1
    label[3:17, 18:20, 2:10] = 2
    for name, array in (("image", image), ("label", label)):
        phantoms.save(tmp_path / f"{name}.nii", array, np.diag([-1.0, 2.0, 3.0, 1.0]))
    found = survey.measure(Case("a", [str(tmp_path / "image.nii")], str(tmp_path / "label.nii")))
    assert (found.cropped_shape, found.filled_shape) == ([20, 30, 12], [16, 20, 11])
    assert quick.thinnest_mm([found]) == pytest.approx([5, 4, 9])
    assert images.filled_box([np.full((3, 3, 3), 7)], [[0, 3]] * 3) == [[0, 3]] * 3


def test_auto_keeps_what_a_run_began_with(tmp_path):
    def chosen():
        return read_options(quick_plan="auto", output_dir=str(tmp_path)).quick_plan

    (tmp_path / "run.json").write_text('{"options": {}}')
    assert chosen() is True  # nothing would be continued
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/step_00000007.pt").touch()
    assert chosen() is False
    (tmp_path / "run.json").write_text(json.dumps({"options": {"quick_plan": True}}))
    assert chosen() is True


def test_a_quick_model_predicts_on_the_whole_grid_of_a_masked_scan(tmp_path):
    for index in range(5):
        image, label = phantoms.organ(index, (40, 40, 40))
        padded = np.pad(image, 6, constant_values=-1024), np.pad(label > 0, 6).astype(np.uint8)
        for file, array in zip((f"imagesTr/c{index}.nii", f"labelsTr/c{index}.nii"), padded, strict=True):
            phantoms.save(tmp_path / "data" / file, array, np.eye(4))
    run = harness.train(tmp_path / "data", tmp_path / "run", quick=True, patch_size=16, epochs=1).succeed().folder
    predictor = Predictor.load(run / "models/model.pt")
    assert min(predictor.plan.spacing) > 2 and predictor.plan.chain[0]["crop"] == "blank"
    mask = np.asarray(predictor.predict(tmp_path / "data/imagesTr/c0.nii").dataobj)
    assert mask.shape == (52, 52, 52) and mask.sum() == mask[6:46, 6:46, 6:46].sum() > 0
