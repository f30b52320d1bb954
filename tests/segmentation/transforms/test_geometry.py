"""A label that goes through preprocessing and back is found in place."""

import itertools

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import Compose
from scipy import ndimage
from scipy.spatial.transform import Rotation

import forms
import rankwise
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.report.predictions import write_prediction
from rankwise_tools.data.phantoms import save

LABELS = Labels([0, 205, 420], {"a": [205], "b": [420]})
ALL_ORIENTATIONS = [
    "".join(codes) for axes in itertools.permutations(("RL", "AP", "SI")) for codes in itertools.product(*axes)
]


def preprocess(folder, image, label, affine, spacing, orientation="RAS", labels=LABELS):
    save(folder / "image.nii", image, affine)
    save(folder / "label.nii", label, affine)
    steps = [rankwise.LoadCased(1, labels, orientation), rankwise.CropToNonzerod()]
    steps += [rankwise.Normalized([{"scheme": "zscore"}]), rankwise.Resampled(spacing), rankwise.Compactd(labels)]
    return Compose(steps)({"image": [str(folder / "image.nii")], "label": str(folder / "label.nii")})


def there_and_back(folder, *arguments, labels=LABELS):
    item = preprocess(folder, *arguments, labels=labels)
    logits = torch.from_numpy(np.stack([item["label"][0] == index for index in range(3)])).float()
    restored = rankwise.Restored(labels)({**item, "pred": logits})["pred"]
    write_prediction(folder / "prediction.nii.gz", restored, np.array(item["geometry"]["affine"]))
    return nib.load(folder / "prediction.nii.gz")


def random_case(random):
    """Two boxes off the centre of a body that has a different empty margin on each side."""
    body, margins = random.integers(18, 26, 3), random.integers(0, 7, (3, 2))
    label = np.zeros(body, np.int16)
    label[2:10, 1:9, 3:12], label[11:17, 8:17, 9:16] = 205, 420
    affine = np.eye(4)
    spacing = random.uniform(0.6, 1.6, 3) * random.permutation([1, 1, random.choice([1, 5])])
    affine[:3] = np.c_[Rotation.random(random_state=random).as_matrix() * spacing, random.uniform(-200, 200, 3)]
    affine[:3, 0] *= random.choice([-1, 1])
    return np.pad(label + random.uniform(1, 9, body), margins).astype(np.float32), np.pad(label, margins), affine


def assert_in_place(prediction, label, affine, least_dice, most_shift_voxels):
    found = np.asarray(prediction.dataobj)
    assert found.shape == label.shape
    np.testing.assert_allclose(prediction.affine, affine, atol=1e-4)
    assert np.unique(found).tolist() == np.unique(label).tolist()
    for ours, theirs in ((found == value, label == value) for value in np.unique(label)[1:]):
        assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) >= least_dice
        assert np.abs(np.subtract(*map(ndimage.center_of_mass, (ours, theirs)))).max() <= most_shift_voxels


@pytest.mark.parametrize("seed", range(60))
def test_a_label_comes_back_in_place(seed, tmp_path):
    random = np.random.default_rng(seed)
    image, label, affine = random_case(random)
    orientation = str(random.choice(ALL_ORIENTATIONS))
    own = np.array(preprocess(tmp_path, image, label, affine, None, orientation)["geometry"]["spacing"])
    for spacing, least_dice, most_shift in (
        (None, 1, 0),
        ((own * random.uniform(0.4, 0.8, 3)).tolist(), 0.99, 0.05),
        ((own * random.uniform(0.7, 1.5, 3)).tolist(), 0.75, 1),
    ):
        prediction = there_and_back(tmp_path, image, label, affine, spacing, orientation)
        assert_in_place(prediction, label, affine, least_dice, most_shift)


@pytest.mark.parametrize("seed", range(40))
def test_the_network_sees_the_same_whatever_the_stored_axis_order(seed, tmp_path):
    random = np.random.default_rng(seed)
    image, label, affine = random_case(random)
    first = preprocess(tmp_path, image, label, affine, [1.5, 2, 2.5])
    turn = nib.orientations.axcodes2ornt(str(random.choice(ALL_ORIENTATIONS)))
    turned = [nib.orientations.apply_orientation(array, turn) for array in (image, label)]
    second = preprocess(tmp_path, *turned, affine @ nib.orientations.inv_ornt_aff(turn, image.shape), [1.5, 2, 2.5])
    np.testing.assert_array_equal(second["image"], first["image"])
    np.testing.assert_array_equal(second["label"], first["label"])


@pytest.mark.parametrize("degrees", [(0, 0, 45), (45, 0, 0), (45, 45, 0)])
def test_a_scan_halfway_between_two_orientations_is_turned_the_same_way_from_any_axis_order(degrees, tmp_path):
    image, label, _ = random_case(np.random.default_rng(0))
    affine = forms.tilted(np.diag([0.7, 1.3, 2.1, 1]), degrees)
    first = preprocess(tmp_path, image, label, affine, None)["label"]
    for codes in ALL_ORIENTATIONS[::5]:
        turn = nib.orientations.axcodes2ornt(codes)
        turned = [nib.orientations.apply_orientation(array, turn) for array in (image, label)]
        stored = affine @ nib.orientations.inv_ornt_aff(turn, image.shape)
        np.testing.assert_array_equal(preprocess(tmp_path, *turned, stored, None)["label"], first)
        assert_in_place(there_and_back(tmp_path, *turned, stored, None), turned[1], stored, 1, 0)


@pytest.mark.real_data
def test_thick_oblique_prostates_come_back_in_place(real_data, tmp_path):
    for path in sorted((real_data / "prostate_labels").iterdir()):
        label, affine = np.asarray(nib.load(path).dataobj).astype(np.uint8), nib.load(path).affine
        image = ndimage.maximum_filter(label, 9) * 50.0 + label
        labels = Labels([0, 1, 2], {"PZ": [1], "TZ": [2]})
        assert_in_place(
            there_and_back(tmp_path, image, label, affine, [0.5, 0.5, 3], labels=labels), label, affine, 0.98, 0.1
        )
