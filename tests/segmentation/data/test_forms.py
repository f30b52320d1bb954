"""The same cases give the same plan and losses in every layout and file form."""

import json

import nibabel as nib
import numpy as np
import pytest

import forms
import harness

SHORT = {"epochs": 1, "steps_per_epoch": 3}
HIPPOCAMPUS_CASES = 20
# For the other forms, test_images.py shows at less cost that the same voxels come back.
TRAINED_ON_PHANTOMS = [*forms.LAYOUTS, "mixed orientations", "mhd"]


def outcome(root, **flags):
    folder = harness.train(root, root.parent / "run", **SHORT, **flags).succeed().folder
    plan = json.loads((folder / "models/plan.json").read_text())
    plan["labels"]["classes"] = list(plan["labels"]["classes"].values())  # not every layout names them
    plan["data"]["volumes_ml"] = list(plan["data"]["volumes_ml"].values())
    del plan["data"]["calibration"]  # it follows from the weights, and names the classes
    del plan["data"]["planning"]["inputs"]  # those names again, and the options that a layout needs
    return plan, harness.losses(folder), json.loads((folder / "split.json").read_text())


def reference_of(cases, folder):
    forms.decathlon(folder / "data", cases)
    return cases, outcome(folder / "data")


def compare(reference, form, folder):
    cases, (plan, losses, split) = reference
    root = folder / "a study #2"
    flags = (
        forms.LAYOUTS[form](root, cases, split) if form in forms.LAYOUTS else forms.decathlon(root, cases, form=form)
    )
    own_plan, own_losses, own_split = outcome(root, **flags)
    assert own_plan == plan
    assert own_split[0] == split[0]
    assert own_losses == pytest.approx(losses, abs=1e-5)
    assert len(losses) == 3


@pytest.fixture(scope="module")
def phantom_reference(tmp_path_factory):
    return reference_of(forms.organs(6), tmp_path_factory.mktemp("forms"))


@pytest.fixture(scope="module")
def hippocampus_reference(real_data, tmp_path_factory):
    cases = {}
    for path in sorted((real_data / "Task04_Hippocampus/imagesTr").glob("h*.nii.gz"))[:HIPPOCAMPUS_CASES]:
        image, label = nib.load(path), nib.load(path.parent.parent / "labelsTr" / path.name)
        array = np.asarray(image.dataobj).copy()
        array[0, 0, 0] = 0  # which one form stores as NaN
        cases[path.name.removesuffix(".nii.gz")] = (array, np.asarray(label.dataobj), image.affine)
    return reference_of(cases, tmp_path_factory.mktemp("hippocampus"))


@pytest.mark.parametrize("form", TRAINED_ON_PHANTOMS)
def test_phantoms(phantom_reference, form, tmp_path):
    compare(phantom_reference, form, tmp_path)


@pytest.mark.real_data
@pytest.mark.parametrize("form", [*forms.LAYOUTS, *list(forms.FILES)[1:]])
def test_hippocampus(hippocampus_reference, form, tmp_path):
    compare(hippocampus_reference, form, tmp_path)
