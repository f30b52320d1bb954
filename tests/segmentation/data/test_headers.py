"""Where voxels lie: a mask overlays its image in nibabel and in ITK, and a header is part of the data."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import forms
import harness
import rankwise
from rankwise.bundle.settings import differences
from rankwise.errors import UserError
from rankwise.segmentation.data import checks
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.survey import measure, survey
from rankwise.segmentation.plan.plan import Plan
from released import runs

SHIFTED = np.eye(4) + np.eye(4, k=3) * 10
MILLIMETRES = {"meter": 1000, "micron": 0.001}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for name in ("data", "finished"):
        runs.unpack(name, root)
    return root


@pytest.fixture(scope="module")
def scan(root):
    return nib.load(min((root / "data/mr/imagesTr").iterdir()))


@pytest.fixture(scope="module")
def predictor(root):
    """With a plan of today's format."""
    folder = shutil.copytree(root / "finished/models", root / "today")
    replace(Plan.load(folder / "plan.json"), unitless_spacing=None).save(folder / "plan.json")
    return rankwise.Predictor.load(folder / "model.pt", "cpu", "fp32")


def voxels(image):
    return np.asarray(image.dataobj)


def with_forms(array, qform, sform, codes=(1, 2), kind=nib.Nifti1Image):
    image = kind(array, None)
    image.header.set_qform(qform, codes[0])
    image.header.set_sform(sform, codes[1])
    return image


def in_unit(image, unit, factor=None):
    result = nib.Nifti1Image(voxels(image), np.diag([*[factor or 1 / MILLIMETRES[unit]] * 3, 1]) @ image.affine)
    result.header.set_xyzt_units(unit)
    return result


def analyze(array, origin):
    image = nib.Spm2AnalyzeImage(array, None)
    image.header.set_zooms((1.0, 1.25, 1.5))
    image.header["origin"][:3] = origin
    return image


HEADERS = {
    "disagreeing.nii.gz": lambda array: with_forms(array, np.eye(4), SHIFTED),
    "only_qform.nii": lambda array: with_forms(array, forms.tilted(SHIFTED), np.eye(4), (1, 0)),
    "no_codes.nii": lambda array: with_forms(array, np.diag([1, 1.25, 1.5, 1]), SHIFTED, (0, 0)),
    "pair.hdr": lambda array: with_forms(array, forms.tilted(forms.LPS), SHIFTED, (1, 4), nib.Nifti1Pair),
    "analyze.hdr": lambda array: analyze(array, 0),
    "spm.hdr": lambda array: analyze(array, (3, 4, 5)),
    "metres.nii": lambda array: in_unit(nib.Nifti1Image(array, SHIFTED), "meter"),
    "microns.nii": lambda array: in_unit(nib.Nifti1Image(array, SHIFTED), "micron"),
}


def assert_overlays(mask, image):
    sitk = pytest.importorskip("SimpleITK")
    np.testing.assert_allclose(nib.load(mask).affine, nib.load(image).affine, atol=1e-6)
    ours, theirs = sitk.ReadImage(mask), sitk.ReadImage(image)
    ours = ours[..., 0] if ours.GetDimension() == 4 else ours
    for name in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(ours, name)() == pytest.approx(getattr(theirs, name)(), abs=1e-5), name


@pytest.mark.parametrize("name", HEADERS)
def test_a_predictors_results_overlay_their_image(name, predictor, scan, tmp_path):
    nib.save(HEADERS[name](voxels(scan)), path := tmp_path / name)
    for result in (predictor.predict(path), predictor.probabilities(path), predictor.predict(nib.load(path))):
        nib.save(result, tmp_path / "result.nii")
        assert_overlays(tmp_path / "result.nii", path)


def test_the_commands_masks_overlay_their_images(root, scan, tmp_path):
    (tmp_path / "in").mkdir()
    for name, make in HEADERS.items():
        nib.save(make(voxels(scan)), tmp_path / "in" / name)
    harness.start(
        "inference", tmp_path / "in", tmp_path / "out", checkpoint=root / "finished/models/model.pt"
    ).succeed()
    for name in HEADERS:
        assert_overlays(tmp_path / "out" / f"{name.split('.')[0]}.nii.gz", tmp_path / "in" / name)


def test_both_forms_of_a_nifti_2_are_kept(predictor, scan, tmp_path):
    qform = forms.tilted(forms.LPS)
    nib.save(with_forms(voxels(scan), qform, SHIFTED, (1, 4), nib.Nifti2Image), tmp_path / "two.nii")
    header = predictor.predict(tmp_path / "two.nii").header
    assert (header["qform_code"], header["sform_code"]) == (1, 4)
    np.testing.assert_allclose([header.get_qform(), header.get_sform()], [qform, SHIFTED], atol=1e-5)


def test_an_affine_that_was_edited_in_memory_counts(predictor, scan):
    image = nib.Nifti1Image(voxels(scan), np.eye(4))
    image.affine[:] = SHIFTED
    np.testing.assert_array_equal(predictor.predict(image).affine, SHIFTED)


@pytest.mark.parametrize(
    ("name", "doubt"),
    [("disagreeing.nii.gz", "disagree by up to 10.0 voxels"), ("no_codes.nii", "neither"), ("only_qform.nii", None)],
)
def test_a_header_that_programs_read_differently_is_a_warning(name, doubt, scan, tmp_path):
    nib.save(HEADERS[name](voxels(scan)), tmp_path / name)
    problems = checks.outliers({"a": measure(Case("a", [str(tmp_path / name)]))}, ["MRI"])
    found = [(p.is_error, "its image" in p.message, doubt in p.message) for p in problems]
    assert found == ([(False, True, True)] if doubt else [])


@pytest.mark.parametrize("unit", MILLIMETRES)
def test_a_scan_gives_the_same_mask_in_any_unit(unit, root, predictor, scan):
    expected = voxels(predictor.predict(scan))
    assert len(np.unique(expected)) > 1
    for model in (predictor, rankwise.Predictor.load(root / "finished", "cpu", "fp32")):
        mask = model.predict(in_unit(scan, unit))
        np.testing.assert_array_equal(voxels(mask), expected)
        assert mask.header.get_xyzt_units()[0] == unit


def test_a_label_may_have_its_images_numbers_without_their_unit_or_be_in_millimetres(scan, tmp_path):
    nib.save(image := in_unit(scan, "meter"), tmp_path / "image.nii")
    for affine in (image.affine, scan.affine):
        nib.save(nib.Nifti1Image(np.ones(scan.shape, np.uint8), affine), tmp_path / "label.nii")
        record = measure(Case("a", [str(tmp_path / "image.nii")], str(tmp_path / "label.nii")))
        assert sorted(record.spacing) == pytest.approx(sorted(scan.header.get_zooms()))


@pytest.mark.parametrize(("unit", "factor"), [("meter", 0.001), ("micron", 1000), ("micron", 1)])
def test_a_model_that_was_trained_on_unconverted_units_keeps_its_masks(unit, factor, root, predictor, scan, tmp_path):
    run = shutil.copytree(root / "finished", tmp_path / "run")
    plan = json.loads((run / "models/plan.json").read_text())
    plan["spacing"] = [side * factor for side in plan["spacing"]]
    plan["data"]["median_spacing"] = [round(side * factor, 4) for side in plan["data"]["median_spacing"]]
    (run / "models/plan.json").write_text(json.dumps(plan))
    for _ in ("as released", "saved again"):
        mask = rankwise.Predictor.load(run, "cpu", "fp32").predict(in_unit(scan, unit, factor))
        np.testing.assert_array_equal(voxels(mask), voxels(predictor.predict(scan)))
        Plan.load(run / "models/plan.json").save(run / "models/plan.json")


def rewrite(data, change, pattern="*"):
    for path in sorted(data.glob(f"*Tr/{pattern}")):
        nib.save(change(nib.load(path)), path)


def stretched(image):
    return nib.Nifti1Image(voxels(image), image.affine @ np.diag([1, 1, 1.2, 1]))


def first_case(data):
    return min((data / "labelsTr").iterdir()).name.split(".")[0]


def test_a_grid_has_changed_unless_only_its_axis_order_has(scan, tmp_path):
    def grids(array, affine):
        nib.save(nib.Nifti1Image(array, affine), tmp_path / "a.nii")
        return {"grids": {"a": measure(Case("a", [str(tmp_path / "a.nii")])).affine}}

    array, affine = voxels(scan), forms.tilted(SHIFTED @ scan.affine)
    before = grids(array, affine)
    assert not list(differences(before, grids(*forms.turned(array, affine, "PIR"))))
    for other in (affine @ np.diag([1, 1, 1.01, 1]), SHIFTED @ affine, forms.tilted(affine, (1, 0, 0))):
        assert list(differences(before, grids(array, other))) == [
            "in the data, the case a has another spacing, direction or origin"
        ]


@pytest.mark.slow
def test_a_released_run_goes_on_in_its_units_and_then_notices_a_corrected_spacing(tmp_path):
    data, run = runs.unpack("data", tmp_path) / "mr", runs.unpack("dynunet", tmp_path)
    rewrite(data, lambda image: in_unit(image, "micron", 1))  # which that release read as it did millimetres
    runs.start("dynunet", tmp_path, run).succeed()
    expected = json.loads((runs.HERE / "recorded.json").read_text())["continued"]["dynunet"]
    assert not runs.differences(runs.outcome(run), expected)
    assert "nothing to do" in runs.start("dynunet", tmp_path, run).succeed().output
    rewrite(data, lambda image: in_unit(stretched(image), "micron", 1), f"{first_case(data)}*")
    assert f"{first_case(data)} has another spacing" in runs.start("dynunet", tmp_path, run).wait().error


@pytest.mark.slow
def test_a_released_run_with_a_fixed_spacing_notices_one_corrected_case(tmp_path):
    data, run = runs.unpack("data", tmp_path) / "ct", runs.unpack("btcv", tmp_path)
    rewrite(data, stretched, f"{first_case(data)}*")
    error = runs.start("btcv", tmp_path, run).wait().error
    assert "Cannot continue" in error and "the data's" in error


@pytest.mark.parametrize(
    "module", ["data.images._read_nifti", "transforms.preprocess.nonzero_box", "transforms.restore._fill"]
)
def test_a_case_too_large_for_memory_is_named(module, predictor, scan, monkeypatch):
    monkeypatch.setattr(f"rankwise.segmentation.{module}", lambda *arguments: np.ones(2**60, np.uint8))
    path = scan.get_filename()
    with pytest.raises(UserError, match=rf"{Path(path).name[:6]}.* too large for the memory.*Crop"):
        predictor.predict(path)
    if module.startswith("data"):
        assert survey([Case("a", [path])], None)[0].startswith(f"{path} is too large for the memory")
