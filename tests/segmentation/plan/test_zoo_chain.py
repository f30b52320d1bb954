"""The model zoo's preprocessing, from `LoadImaged` on, in our bundles."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.bundle import ConfigParser
from monai.data import MetaTensor

import harness
import rankwise
from rankwise import Plan, Predictor, Preprocessing
from rankwise_tools.data import phantoms
from rankwise_tools.sharing.pack import pack
from segmentation.plan.test_chain import BOTH, MODES, PLAN, refusal, restored

ZOO = [
    {"_target_": "LoadImaged", "keys": BOTH},
    {"_target_": "EnsureChannelFirstd", "keys": BOTH},
    {"_target_": "Orientationd", "keys": BOTH, "axcodes": "RAS", "labels": None},
    {"_target_": "Spacingd", "keys": BOTH, "pixdim": [0.6, 0.7, 0.9], "mode": MODES},
    {
        "_target_": "ScaleIntensityRanged",
        "keys": "image",
        "a_min": 20,
        "a_max": 200,
        "b_min": 0,
        "b_max": 1,
        "clip": True,
    },
    {"_target_": "CropForegroundd", "keys": BOTH, "source_key": "image"},
    {"_target_": "EnsureTyped", "keys": BOTH},
]
CROP = {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, "label_key": "label", "spatial_size": [16] * 3}
CROP |= {"num_samples": 2, "image_key": "image"}
# Oblique, with unequal spacings, two axes swapped and one flipped.
AFFINE = nib.affines.from_matvec(
    nib.eulerangles.euler2mat(0.2, -0.1, 0.15) @ [[0, -1.3, 0], [0.9, 0, 0], [0, 0, 2.1]], [5, -7, 30]
)


def built(specs):
    return ConfigParser({"steps": specs}).get_parsed_content("steps")


def write_case(folder, index=0, values=(205, 420)):
    label = np.zeros((24, 20 + index, 14), np.int16)
    label[5:12, 6:15, 3:7], label[13:17, 4:8, 8:11] = values
    image = np.zeros(label.shape, np.float32)
    image[2:21, 3:17, 1:12] = np.random.default_rng(index).uniform(30, 60, (19, 14, 11))
    image += 70 * (label == values[0]) + 130 * (label == values[1])
    files = {"image": str(folder / f"image_{index}.nii.gz"), "label": str(folder / f"label_{index}.nii.gz")}
    phantoms.save(folder / files["image"], image, AFFINE)
    phantoms.save(folder / files["label"], label, AFFINE)
    return files


def values(image):
    return np.asarray((nib.load(image) if not hasattr(image, "affine") else image).dataobj)


def loaded(file):
    """With the exact affine: from a rounded, oblique one, `Spacingd` shifts its grid by part of a voxel."""
    return MetaTensor(values(file)[None].astype(np.float32), affine=torch.tensor(AFFINE))


@pytest.mark.filterwarnings("error:.*swaps axes")
def test_it_gives_what_monai_gives_and_is_undone(tmp_path):
    files = write_case(tmp_path)
    expected = T.Compose(built(ZOO[2:]))({key: loaded(file) for key, file in files.items()})
    for preprocessing in (Preprocessing(built(ZOO), PLAN), Preprocessing.of(replace(PLAN, chain=ZOO))):
        item = preprocessing({**files, "image": [files["image"]]})
        np.testing.assert_allclose(item["image"], expected["image"], atol=1e-4)
        np.testing.assert_array_equal(PLAN.labels.to_values(item["label"]), expected["label"])
        np.testing.assert_array_equal(restored(item), values(files["label"]))
        assert [item["label"].flat[places].mean() for places in item["foreground"]] == [1, 2]


class OwnReader(T.LoadImaged):
    pass


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([T.LoadImaged([*BOTH, "weight"])], "cannot use weight"),
        ([OwnReader(BOTH)], "no record of its grid"),
        ([T.LoadImaged(BOTH), T.MapLabelValued("label", [1, 205], [0, 1])], "numbered 0, 1, 2"),
    ],
)
def test_what_cannot_mean_what_it_says_is_refused(steps, named, tmp_path):
    assert named in refusal(lambda: Preprocessing(steps, PLAN)(write_case(tmp_path)))


@pytest.fixture(scope="module")
def oblique(tmp_path_factory):
    root = tmp_path_factory.mktemp("oblique")
    cases = [write_case(root, index, (1, 2)) for index in range(5)]
    description = {"training": cases, "labels": {"0": "background", "1": "organ", "2": "lesion"}}
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def train(data, output, overlay, **flags):
    return harness.train(data, output, overlay=overlay, **{"patch_size": 16, "epochs": 1, **flags})


@pytest.fixture(scope="module")
def run(oblique, tmp_path_factory):
    overlay = {"preprocessing": {"_target_": "Compose", "transforms": ZOO}, "patch_transforms": [CROP]}
    return train(oblique, tmp_path_factory.mktemp("zoo"), overlay).succeed().folder


def with_monai_alone(run, file):
    plan = Plan.beside(run / "models/model.pt")
    network = rankwise.build_network(plan).eval()
    network.load_state_dict(torch.load(run / "models/model.pt", weights_only=True))
    specs = [step | {"keys": "image"} | ({"mode": "bilinear"} if "mode" in step else {}) for step in ZOO[2:]]
    preprocessing = T.Compose(built(specs))
    item = preprocessing({"image": loaded(file)})
    with torch.no_grad():
        logits = rankwise.SlidingWindow(plan.patch_size, plan.out_channels)(item["image"].as_tensor()[None], network)[0]
    logits = MetaTensor(logits, item["image"].affine, applied_operations=item["image"].applied_operations)
    return preprocessing.inverse({"image": logits})["image"].argmax(0)


def test_its_model_is_evaluated_and_predicts_on_the_inputs_grid(run, oblique, tmp_path):
    model, file = run / "models/model.pt", oblique / "image_1.nii.gz"
    harness.start("evaluate", oblique, tmp_path / "scores", checkpoint=model, precision="fp32").succeed()
    ours, theirs = (harness.records(folder, "validation")[-1] for folder in (tmp_path / "scores", run))
    assert ours["dice"] == pytest.approx(theirs["dice"]) and ours["mean_dice"] > 0
    job = harness.start("inference", file, tmp_path / "masks", checkpoint=model, precision="fp32").succeed()
    mask, expected = nib.load(tmp_path / "masks" / file.name), with_monai_alone(run, file).numpy()
    np.testing.assert_allclose(mask.affine, AFFINE, atol=1e-4)
    inside = np.s_[3:20, 4:16, 2:11]  # at the crop's edge, MONAI blends in its padding
    assert len(np.unique(expected)) > 1 and (values(mask) != expected)[inside].mean() < 1e-3
    assert "takes effect" not in job.output
    pack(str(run), str(tmp_path / "model.zip"))
    for source in (run, tmp_path / "model.zip"):
        np.testing.assert_array_equal(values(Predictor.load(source, precision="fp32").predict(file)), values(mask))


@pytest.mark.slow
def test_the_zoos_two_chains_train_alike_on_any_number_of_ranks(oblique, tmp_path):
    chains = {"train#preprocessing": [*ZOO, CROP], "validate#preprocessing": ZOO}
    overlay = {id: {"_target_": "Compose", "transforms": steps} for id, steps in chains.items()}
    one, two = (train(oblique, tmp_path / f"{n}", overlay, ranks=n, steps_per_epoch="auto").succeed() for n in (1, 2))
    assert len(harness.losses(one.folder)) == 2  # four cases, with two crops each, in batches of four
    assert harness.losses(two.folder) == pytest.approx(harness.losses(one.folder), abs=1e-5)
    assert Plan.load(one.folder / "models/plan.json").chain == ZOO


@pytest.mark.slow
def test_what_only_prediction_would_meet_is_refused_before_training(oblique, tmp_path):
    pad = {"_target_": "BorderPadd", "keys": "image", "spatial_border": 2}
    overlay = {"validate#preprocessing": {"_target_": "Compose", "transforms": ["@preprocessing", pad]}}
    job = train(oblique, tmp_path, overlay, fold="all").wait()
    assert "must move image and label together" in job.error and not harness.losses(tmp_path)


@pytest.mark.slow
def test_a_swap_of_axes_does_not_get_two_sides_mirrored(run, oblique, tmp_path):
    replace(Plan.load(run / "models/plan.json"), chain=None, mirror_axes=[1, 2]).save(tmp_path / "plan.json")
    overlay = {"+preprocessing#transforms": [{"_target_": "Orientationd", "keys": BOTH, "axcodes": "SAR"}]}
    assert "--mirror_axes 0,1." in train(oblique, tmp_path / "run", overlay, plan=tmp_path / "plan.json").wait().error
