"""MONAI's transforms and a user's own, on the way from logits to a mask."""

from importlib.util import find_spec
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as T
from scipy import ndimage

import forms
from rankwise import KeepLargestComponentd, LoadCased, Postprocessing, Resampled, Restored, UserError
from rankwise.errors import user_error_in
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.predict import zoo
from rankwise.segmentation.transforms.logits import WholeLogits
from rankwise.segmentation.transforms.restore import keep_largest_component
from rankwise_tools.data.phantoms import save

CLASSES = Labels([0, 1, 4], {"a": [1], "b": [4]}, ignore=9)
REGIONS = Labels.of_brats("brats2021")
AFFINE = forms.turned(np.zeros((2, 2, 2)), forms.tilted(np.diag([1.0, 1.2, 1.5, 1])), "SLA")[1]
TRUTH = np.random.default_rng(0).choice(np.array([0, 1, 4], np.uint8), (12, 14, 16))


def make_case(folder, labels, truth=TRUTH):
    save(folder / "a.nii.gz", np.pad(np.ones((10, 12, 14), np.float32), 1), AFFINE)
    save(folder / "label.nii.gz", truth, AFFINE)
    source = {"name": "a", "image": [str(folder / "a.nii.gz")], "label": str(folder / "label.nii.gz")}
    case = Resampled([2, 2, 2])(LoadCased(1, labels, crop=True)(source))
    logits = 3 * torch.randn(3, *case["image"].shape[1:], generator=torch.Generator().manual_seed(0))
    return {**case, "source": source, "pred": WholeLogits(logits)}


@pytest.fixture
def case(tmp_path):
    return make_case(tmp_path, CLASSES)


def run(case, *steps, labels=CLASSES):
    return Postprocessing(steps, SimpleNamespace(labels=labels, largest_component=None))(case)


def test_stock_transforms_follow_restored_and_own_ones_keep_their_array(case, tmp_path):
    plain, seen = Restored(CLASSES)(case)["pred"], []
    note = T.Lambdad("pred", lambda mask: seen.append(mask) or mask)
    largest = KeepLargestComponentd(CLASSES, ["b"])
    saver = T.SaveImaged("pred", output_dir=tmp_path, separate_folder=False, print_log=False)
    mask = run(case, Restored(CLASSES), T.LabelFilterd("pred", [4]), note, largest, saver)["pred"]
    np.testing.assert_array_equal(seen[0], np.where(plain == 4, plain, 0), strict=True)
    np.testing.assert_array_equal(mask, keep_largest_component(seen[0], [4]), strict=True)
    assert type(seen[0]) is type(mask) is np.ndarray
    saved = nib.load(tmp_path / "a_trans.nii.gz")
    np.testing.assert_array_equal(saved.get_fdata(), mask)
    np.testing.assert_allclose(saved.affine, AFFINE, atol=1e-5)


def test_monais_largest_component_is_ours(case):
    steps = [Restored(CLASSES), T.KeepLargestConnectedComponentd("pred", applied_labels=[4])]
    if not find_spec("skimage"):
        with pytest.raises(UserError, match="pip install scikit-image"):
            run(case, *steps)
        return
    np.testing.assert_array_equal(run(case, *steps)["pred"], keep_largest_component(steps[0](case)["pred"], [4]))


def test_holes_are_filled(case):
    shell = np.pad(np.pad(np.zeros((2, 2, 2), np.uint8), 3, constant_values=4), [(2, 2), (3, 3), (4, 4)])
    mask = run(case, Restored(CLASSES), lambda data: {**data, "pred": shell}, T.FillHolesd("pred"))["pred"]
    np.testing.assert_array_equal(mask, 4 * ndimage.binary_fill_holes(shell))


@pytest.mark.parametrize(
    ("add", "drop"),
    [
        (T.Lambdad("pred", lambda x: x[None]), T.Lambdad("pred", lambda x: np.asarray(x[0]))),
        (T.EnsureChannelFirstd("pred", channel_dim="no_channel"), T.SqueezeDimd("pred", update_meta=False)),
    ],
)
def test_chains_that_add_the_channel_themselves_keep_working(case, add, drop):
    plain = Restored(CLASSES)(case)["pred"]
    mask = run(case, Restored(CLASSES), add, T.LabelFilterd("pred", [4]), drop)["pred"]
    np.testing.assert_array_equal(mask, np.where(plain == 4, plain, 0), strict=True)


@pytest.mark.parametrize("argmax", [False, [True, False]])
def test_one_hot_after_restored_reaches_metrics_and_leaves_the_mask(case, argmax):
    result = run(case, Restored(CLASSES), T.AsDiscreted(["pred", "label"], argmax=argmax, to_onehot=5))
    np.testing.assert_array_equal(result["pred"], Restored(CLASSES)(case)["pred"], strict=True)
    output = zoo.output(result, CLASSES)
    for key, mask in (("pred", result["pred"]), ("label", TRUTH)):
        np.testing.assert_array_equal(output[key], [mask == value for value in range(5)])


@pytest.mark.parametrize(("labels", "groups"), [(CLASSES, [0, 1, 4]), (REGIONS, [[1, 4], [1, 2, 4], [4]])])
def test_metrics_get_a_mask_for_each_output_without_the_ignored_voxels(tmp_path, labels, groups):
    truth = TRUTH.copy()
    truth[:5] = labels.ignore or 2
    result = run(make_case(tmp_path, labels, truth), Restored(labels), labels=labels)
    output = zoo.output(result, labels)
    for key, mask in (("pred", result["pred"]), ("label", truth)):
        np.testing.assert_array_equal(output[key], [np.isin(mask, group) & (truth != 9) for group in groups])
        np.testing.assert_allclose(output[key].affine, AFFINE, atol=1e-5)


@pytest.mark.parametrize("labels", [CLASSES, REGIONS])
def test_probabilities_before_restored_change_no_mask(tmp_path, labels):
    case, activation = make_case(tmp_path, labels), "sigmoid" if labels.paint else "softmax"
    for ending in ([Restored(labels)], [], [T.Invertd("pred", T.Compose(), "image"), KeepLargestComponentd(labels)]):
        mask = run(case, T.Activationsd("pred", **{activation: True}), *ending, labels=labels)["pred"]
        np.testing.assert_array_equal(mask, Restored(labels)(case)["pred"])


@pytest.mark.parametrize(
    ("labels", "steps"),
    [
        (CLASSES, [T.AsDiscreted("pred", argmax=True)]),
        (CLASSES, [T.Activationsd("pred", softmax=True), T.AsDiscreted(["pred", "label"], [True, False], 3)]),
        (REGIONS, [T.Activationsd("pred", sigmoid=True), T.AsDiscreted("pred", threshold=0.5)]),
    ],
)
def test_a_zoo_chain_decides_on_the_networks_grid_and_is_restored(tmp_path, labels, steps):
    case = make_case(tmp_path, labels)
    logits = case["pred"].values
    decided = (logits > 0 if labels.paint else logits == logits.amax(0)).float() - 0.5
    result, expected = run(case, *steps, labels=labels), Restored(labels)({**case, "pred": decided})["pred"]
    assert (result["pred"] == expected).mean() > 0.97  # voxels halfway between two classes may go either way
    output = zoo.output(result, labels)
    assert output["pred"].shape == output["label"].shape and output["pred"].shape[1:] == logits.shape[1:]


def test_a_function_that_restores_is_not_restored_again(case):
    np.testing.assert_array_equal(run(case, lambda d: Restored(CLASSES)(d))["pred"], Restored(CLASSES)(case)["pred"])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Restored(CLASSES), T.Activationsd("pred", softmax=True)], "Put it before Restored"),
        ([Restored(CLASSES), T.Flipd("pred", 0)], "off its input's grid"),
        ([Restored(CLASSES), T.GaussianSmoothd("pred", 1)], "not whole numbers"),
        ([T.Lambdad("pred", lambda logits: logits[:2])], "Keep a channel for each"),
    ],
)
def test_a_chain_that_would_spoil_the_mask_is_refused(case, steps, message):
    with pytest.raises((UserError, RuntimeError)) as caught:
        run(case, *steps)
    assert message in str(user_error_in(caught.value))
