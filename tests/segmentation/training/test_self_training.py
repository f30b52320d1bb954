"""The option `unlabelled`."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.transforms import RandFlipd

import harness
from harness import assert_same_run, losses, mishap, train
from rankwise import KeepZerosd, RandGammad, RandPatchd, Stages, UserError, read_options
from rankwise.segmentation.data.data import Data
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.unlabelled import _of_patients
from rankwise_tools.data import phantoms

LEARNS = {"quick": True, "epochs": 3, "steps_per_epoch": 60, "global_batch_size": 2, "learning_rate": 0.02}
SCANS = 6


class Names:
    def attach(self, trainer):
        @trainer.on(Events.ITERATION_COMPLETED)
        def note():
            with open(trainer.job.output_dir / "names", "a") as file:
                print(*(sample["name"] for sample in trainer.state.batch), file=file)


def image(dataset, name):
    return next(dataset.glob(f"imagesTr/{name}.*"))


@pytest.fixture(scope="module")
def spare(tmp_path_factory):
    """`scans` are new phantoms and a blank, and `truth` has the phantoms' labels."""
    root = tmp_path_factory.mktemp("spare")
    for index in range(SCANS):
        for folder, array in zip(("scans", "truth"), phantoms.organ(100 + index, (14, 26, 14)), strict=True):
            phantoms.save(root / folder / f"new_{index}.nii.gz", array, np.eye(4))
    phantoms.save(root / "scans/blank.nii.gz", np.zeros((14, 26, 14), np.float32), np.eye(4))
    return root


@pytest.fixture(scope="module")
def run(dataset, spare, tmp_path_factory):
    overlay = {"+train#handlers": [{"_target_": "test_self_training.Names"}]}
    return train(
        dataset, tmp_path_factory.mktemp("run"), overlay=overlay, unlabelled=spare / "scans", **LEARNS
    ).succeed()


def test_half_of_the_samples_come_from_trusted_masks_after_the_first_round(run, spare):
    steps = [line.split() for line in (run.folder / "names").read_text().splitlines()]
    assert [sum(name.startswith("new_") for name in step) for step in steps] == [0] * 60 + [1] * 120
    assert not any("blank" in step for step in steps)
    assert len({name for step in steps[60:120] for name in step if name.startswith("new_")}) < SCANS
    for truth in (spare / "truth").iterdir():
        mask, label = (np.asarray(nib.load(p).dataobj) for p in (run.folder / "unlabelled/epoch_2" / truth.name, truth))
        assert (mask == label)[(mask > 0) | (label > 0)].mean() > 0.5


def test_their_patches_get_the_recipes_augmentation_more_often():
    patch = RandPatchd([8] * 3, rotation_prob=0.2, mirror_axes=[0])
    stages = Stages([patch, RandFlipd("image", 0.5), len], [KeepZerosd([RandGammad(0.1, [0.7, 1.5])], [])]).oftener(2)
    twin, flip, plain = stages.patch
    assert (twin.rotation_prob, twin.scale_prob, twin.mirror_prob) == (pytest.approx(0.36), 0, 0.5)
    assert (flip.prob, plain, patch.rotation_prob) == (0.5, len, 0.2)
    assert stages.device[0].transforms[0].prob == pytest.approx(0.19)


def test_the_model_has_seen_the_scans(run, dataset, spare, tmp_path):
    shutil.copytree(spare / "truth", tmp_path / "data/labelsTr")
    shutil.copytree(spare / "scans", tmp_path / "data/imagesTr", ignore=lambda *_: ["blank.nii.gz"])
    scoring = harness.start("evaluate", tmp_path / "data", tmp_path / "out", checkpoint=run.folder / "models/model.pt")
    assert "No case is left to score" in scoring.wait().error


def chosen(dataset, scans, **options):
    data = Data(read_options(dataset_dir=str(dataset), unlabelled=str(scans), fold=0, **options))
    return [case.name for case in data.unlabelled.cases]


def test_labelled_images_and_namesakes_of_validation_cases_are_left_out(dataset, spare, tmp_path, caplog):
    data = Data(read_options(dataset_dir=str(dataset), fold=0))
    trained, validated = (data.part(side)[0].name for side in ("train", "val"))
    shutil.copy(image(dataset, validated), tmp_path / "copy.nii.gz")
    shutil.copy(image(dataset, trained), tmp_path / "another_copy.nii.gz")
    shutil.copy(spare / "scans/new_0.nii.gz", tmp_path / f"{validated}.nii.gz")
    with pytest.raises(UserError, match="All scans of the option unlabelled have a labelled case's image"):
        chosen(dataset, tmp_path)
    shutil.copy(spare / "scans/new_1.nii.gz", tmp_path / f"{trained}.nii.gz")
    assert chosen(dataset, tmp_path) == [trained]
    assert "Left out 3 of the unlabelled scans" in caplog.text


def test_further_scans_of_a_held_out_patient_are_known_by_name_or_by_id():
    held = [Case("patient007_frame01", [], group="patient007"), Case("a", [], group="P-12")]
    cases = [Case("patient007_frame09", []), Case("patient008_frame01", []), Case("b", [], group="p12"), Case("c", [])]
    assert _of_patients(cases, held, None) == {"patient007_frame09", "b"}
    assert cases[0].group is None


def test_test_cases_serve_only_if_they_have_no_labels(dataset, spare, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    shutil.copytree(spare / "scans", data / "imagesTs", dirs_exist_ok=True, ignore=lambda *_: ["blank.nii.gz"])
    listed = json.loads((data / "dataset.json").read_text())
    listed["test"] = [f"imagesTs/new_{index}.nii.gz" for index in range(SCANS)]
    (data / "dataset.json").write_text(json.dumps(listed))
    assert len(chosen(data, data / "imagesTs")) == SCANS
    shutil.copytree(spare / "truth", data / "labelsTs")
    assert chosen(data, spare / "scans") == ["blank"]


def test_a_list_names_scans_too(dataset, spare, tmp_path):
    (tmp_path / "scans.csv").write_text(f"image\n{spare}/scans/new_3.nii.gz\n")
    assert chosen(dataset, tmp_path / "scans.csv") == ["new_3"]


def test_bad_scans_stop_the_run_before_it_trains(dataset, tmp_path):
    with pytest.raises(UserError, match=r"unlabelled is .*nowhere, which does not exist"):
        chosen(dataset, tmp_path / "nowhere")
    (tmp_path / "torn.nii.gz").write_bytes(b"torn")
    phantoms.save(tmp_path / "two.nii.gz", np.ones((8, 8, 8, 2), np.float32), np.eye(4))
    with pytest.raises(UserError, match=r"(?s)torn.*two.*2 channels"):
        chosen(dataset, tmp_path)


@pytest.mark.slow
def test_it_resumes_bit_for_bit_and_notices_other_scans_or_masks(run, dataset, spare, tmp_path):
    flags, broken = {**LEARNS, "unlabelled": spare / "scans", "num_workers": 1}, tmp_path / "broken"
    for step, group in ((1, "validate"), (70, "train")):
        assert train(dataset, broken, overlay=mishap("SIGTERM", step, tmp_path, group=group), **flags).wait().codes[0]
        (tmp_path / "struck").unlink()
    assert "unlabelled was" in train(dataset, broken, **LEARNS).wait().error
    (broken / "unlabelled").rename(tmp_path / "away")
    assert "is missing. With unlabelled, keep those masks" in train(dataset, broken, **flags).wait().error
    (tmp_path / "away").rename(broken / "unlabelled")
    train(dataset, broken, **flags).succeed()
    assert_same_run(broken, run.folder)


@pytest.mark.slow
def test_three_ranks_of_which_one_sits_out_do_the_same(dataset, spare, tmp_path):
    calm = {"network_def#res_block": False, "quick_augmentation": 1}  # or 120 steps magnify the rounding too much
    flags = {**LEARNS, **calm, "unlabelled": spare / "scans", "epochs": 2}
    one, three = (train(dataset, tmp_path / str(n), ranks=n, **flags).succeed().folder for n in (1, 3))
    trusted = [
        torch.load(max(own.glob("checkpoints/step_*.pt")), weights_only=True)["engine"]["handlers"]["SelfTraining 1"]
        for own in (one, three)
    ]
    assert trusted[0]["trusted"].keys() == trusted[1]["trusted"].keys() != set()
    assert losses(three) == pytest.approx(losses(one), abs=0.02)


@pytest.mark.slow
def test_minutes_leave_time_for_the_labelling(dataset, spare, tmp_path):
    job = harness.start("train", dataset, tmp_path, minutes=0.5, fold="all", unlabelled=spare / "scans").succeed()
    epochs = json.loads((tmp_path / "models/plan.json").read_text())["budget"]["epochs"]
    assert {path.name for path in tmp_path.glob("unlabelled/*")} == {f"epoch_{round(n * epochs / 3)}" for n in (1, 2)}
    assert job.output.count("Training will also learn from 7 unlabelled scans") == 1
