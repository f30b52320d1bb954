"""What prediction writes besides a mask: other formats, probabilities, frames, volumes and warnings."""

import csv
import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import AsDiscreted, LabelFilterd

import forms
import harness
from rankwise import KeepLargestComponentd, Postprocessing, Predictor, UserError
from rankwise.segmentation.data import volumes
from rankwise.segmentation.data.images import InMemory
from rankwise.segmentation.predict import measures
from rankwise_tools.data.phantoms import organ, save

IMAGES = [organ(seed, (15, 27, 13))[0] for seed in range(3)]
AFFINE = forms.tilted(np.diag([1.1, 0.9, 1.3, 1]))
pytestmark = pytest.mark.filterwarnings("ignore:.*Look at its mask")


@pytest.fixture(scope="module")
def predictor(reference_run):
    return Predictor.load(reference_run, "cpu", "fp32")


@pytest.fixture
def predict(reference_run, tmp_path):
    def run(output="out", **flags):
        flags = {"checkpoint": reference_run / "models/model.pt", "precision": "fp32", **flags}
        return harness.start("inference", tmp_path / "in", tmp_path / output, **flags).wait()

    return run


def table(folder):
    with open(folder / "volumes.csv") as file:
        return list(csv.DictReader(file))


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def test_counting_in_any_memory_order():
    mask = np.random.default_rng(0).choice([0, 0, -3, 7, 1000], (9, 8, 7))[::-1].transpose(1, 2, 0)
    after = np.where(np.random.default_rng(1).random(mask.shape) < 0.5, mask, 0).copy("F")
    assert volumes.count(mask) == {value: (mask == value).sum() for value in (-3, 7, 1000)}
    assert volumes.count(mask, after) == {value: ((mask == value) & (after == 0)).sum() for value in (-3, 7, 1000)}
    assert not volumes.count(mask * 0)


def test_the_plan_has_the_range_of_each_class(dataset, predictor):
    for value, name in enumerate(("organ", "lesion"), start=1):
        sizes = [(voxels(path) == value).sum() / 1000 for path in dataset.glob("labelsTr/*")]
        assert predictor.plan.data["volumes_ml"][name] == pytest.approx(
            {"smallest": min(sizes), "largest": max(sizes), "in_every_case": True}
        )


@pytest.mark.parametrize(
    ("cases", "size", "doubt"),
    [
        ([10, 30], 5.5, None),
        ([10, 30], 59, None),
        ([10, 30], 4, "has a volume of 4 ml, far outside the training cases' 10 to 30 ml"),
        ([10, 0, 30], 61, "has a volume of 61 ml, far outside the training cases' 10 to 30 ml"),
        ([10, 30], 0, "was not found, though every training case has it, with 10 to 30 ml"),
        ([10, 0], 0, None),
        ([0, 0], 5, None),
    ],
)
def test_a_volume_far_from_the_training_cases(cases, size, doubt):
    assert volumes.doubt_about_size(size, volumes.ranges([{"a": one} for one in cases]).get("a")) == doubt


def test_what_post_processing_removes_is_measured_wherever_it_stands(predictor):
    case = predictor.preprocessing({"image": [InMemory(nib.Nifti1Image(np.ones((10, 4, 4)), np.eye(4)))]})
    mask = np.zeros((10, 4, 4), np.int64)
    mask[:3], mask[5:7], mask[9, 0] = 1, 1, 2
    logits = torch.nn.functional.one_hot(torch.from_numpy(mask), 3).movedim(-1, 0) * 8.0 - 4

    def warnings(*steps):
        rows = measures.measure(Postprocessing(steps, predictor.plan)({**case, "pred": logits}), predictor.plan)
        return [re.findall(r"had (\d+%) of its voxels removed", row["warning"] or "") for row in rows]

    assert warnings(KeepLargestComponentd(predictor.labels)) == [[], []]
    assert warnings(KeepLargestComponentd(predictor.labels, "organ")) == [["40%"], []]
    assert warnings(AsDiscreted("pred", argmax=True), LabelFilterd("pred", [1])) == [[], ["100%"]]


def test_a_plan_without_volumes_predicts_the_same_and_doubts_none(reference_run, predictor, tmp_path, recwarn):
    path = shutil.copytree(reference_run / "models", tmp_path / "models") / "plan.json"
    plan = json.loads(path.read_text())
    del plan["data"]["volumes_ml"]
    path.write_text(json.dumps(plan))
    image = nib.Nifti1Image(np.tile(IMAGES[0], (3, 2, 2)), np.eye(4))
    mask = Predictor.load(tmp_path, "cpu", "fp32").predict(image)
    assert not [warning for warning in recwarn if "has a volume" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"has a volume of [\d.]+ ml, far outside the training cases'"):
        np.testing.assert_array_equal(predictor.predict(image).dataobj, mask.dataobj)


def test_volumes_cover_all_ranks_and_earlier_runs_and_probabilities_come_later(predict, predictor, tmp_path):
    names = ("=a", "b", "huge")
    for name, image in zip(names, (*IMAGES[:2], np.tile(IMAGES[2], (3, 2, 2))), strict=True):
        save(tmp_path / f"in/{name}.nii.gz", image, AFFINE)
    first = predict(ranks=2).succeed()
    out, rows = first.folder, table(first.folder)
    sizes = [(voxels(out / f"{name}.nii.gz") == value).sum() for name in names for value in (1, 2)]
    assert [(row["case"], row["class"]) for row in rows][:3] == [("'=a", "organ"), ("'=a", "lesion"), ("b", "organ")]
    assert [int(row["voxels"]) for row in rows] == sizes and any(sizes)
    assert [float(row["volume_ml"]) for row in rows] == pytest.approx(np.multiply(sizes, 1.287e-3), abs=2e-6)
    assert "far outside" in rows[4]["warning"] + rows[5]["warning"]

    (tmp_path / "in/=a.nii.gz").unlink()
    again = predict().succeed().output
    assert "Wrote 0 predictions" in again and table(out) == rows
    assert all(re.search("huge: .*far outside", output) for output in (first.output, again))

    written = (out / "b.nii.gz").stat().st_mtime_ns
    predict(save_probabilities="true").succeed()
    saved, direct = nib.load(out / "probabilities/b.nii.gz"), predictor.probabilities(tmp_path / "in/b.nii.gz")
    np.testing.assert_allclose(saved.dataobj, direct.dataobj, atol=1e-6)
    np.testing.assert_array_equal(saved.affine, nib.load(tmp_path / "in/b.nii.gz").affine)
    np.testing.assert_array_equal(np.argmax(saved.dataobj, axis=-1), voxels(out / "b.nii.gz"))
    assert (out / "b.nii.gz").stat().st_mtime_ns == written and table(out) == rows


def test_each_frame_of_a_cine_scan_is_predicted(predict, predictor, tmp_path):
    save(tmp_path / "in/still.nii.gz", IMAGES[0], AFFINE)
    scan = nib.Nifti1Image(np.stack(IMAGES, -1), AFFINE)
    scan.header["pixdim"][4] = 35
    scan.header.set_xyzt_units("mm", "msec")
    nib.save(scan, tmp_path / "in/heart.nii.gz")
    with pytest.raises(UserError, match=r"has 3 channels.*--cine true"):
        predictor.predict(scan)
    out = predict(cine="true", save_probabilities="true").succeed().folder
    mask, frames = nib.load(out / "heart.nii.gz"), [nib.Nifti1Image(image, AFFINE) for image in IMAGES]
    expected = np.stack([predictor.predict(frame).dataobj for frame in frames], -1)
    assert (expected[..., 0] != expected[..., 1]).any()
    np.testing.assert_array_equal(mask.dataobj, expected)
    np.testing.assert_array_equal(predictor.predict(scan, cine=True).dataobj, expected)
    np.testing.assert_array_equal(voxels(out / "still.nii.gz"), expected[..., 0])
    np.testing.assert_allclose(mask.affine, AFFINE, atol=1e-5)
    assert (mask.header.get_zooms()[3], mask.header.get_xyzt_units()) == (35, ("mm", "msec"))
    probabilities = voxels(out / "probabilities/heart.nii.gz")
    np.testing.assert_array_equal(probabilities.argmax(-1), expected)
    np.testing.assert_allclose(predictor.probabilities(scan, cine=True).dataobj, probabilities, atol=1e-6)
    found = [(row["frame"], int(row["voxels"])) for row in table(out) if row["class"] == "organ"]
    sizes = (expected == 1).sum(axis=(0, 1, 2))
    assert found == [("0", sizes[0]), ("1", sizes[1]), ("2", sizes[2]), ("", sizes[0])]


def test_what_cannot_be_written_is_refused_before_any_prediction(predict, tmp_path):
    pytest.importorskip("highdicom")
    save(tmp_path / "in/a.nii.gz", IMAGES[0], AFFINE)
    job = predict(output_format="nifti,dicom_seg")
    assert re.search(r"dicom_seg refers to .* 1 case is not DICOM, such as .*a.nii.gz", job.error)
    (job.folder / "volumes.csv").write_text("image,label\n")
    assert "volumes.csv exists and is no table of predicted volumes" in predict().error
    assert (job.folder / "volumes.csv").read_text() == "image,label\n" and not list(job.folder.glob("a.*"))


def test_every_format_holds_the_same_mask_and_no_file_is_lost(predict, tmp_path):
    from segmentation.formats.test_formats import PLACEMENTS, nrrd, phantoms, read_segments, read_structures

    root, everything = tmp_path / "in", {"output_format": "nifti,seg.nrrd,dicom_seg,rtstruct"}
    for name, image in zip(("oblique", "reversed"), IMAGES, strict=False):
        slices = phantoms.write_series(root / name, image, PLACEMENTS[name], phantoms.study())
    phantoms.write_structures(root / "contours/RS", {}, AFFINE, slices)  # no case
    phantoms.write_series(root / "bare", IMAGES[2], PLACEMENTS["axial"], phantoms.study(FrameOfReferenceUID=""))
    job = predict("in", ranks=2, save_probabilities="true", **everything)
    assert re.search(r"1 of the cases failed.*bare: it cannot be written as dicom_seg.*FrameOfRef", job.error, re.S)
    for name in ("oblique", "reversed"):
        mask = nib.load(root / f"{name}.nii.gz")
        masks = {"organ": np.equal(mask.dataobj, 1), "lesion": np.equal(mask.dataobj, 2)}
        assert len(np.unique(mask.dataobj)) > 1
        np.testing.assert_array_equal(nrrd.read(str(root / f"{name}.seg.nrrd"))[0], mask.dataobj)
        for read, suffix in ((read_segments, "seg"), (read_structures, "rtstruct")):
            found = read(root / f"{name}.{suffix}.dcm", phantoms.TO_RAS @ mask.affine, mask.shape)[1]
            np.testing.assert_equal(found, masks)

    shutil.rmtree(root / "bare")
    (root / "oblique.seg.nrrd").write_text("corrected")
    (root / "reversed.rtstruct.dcm").unlink()
    untouched = (root / "reversed.seg.dcm").read_bytes()
    job = predict("in", save_probabilities="true", **everything).succeed()
    assert "Wrote 1 prediction to" in job.output and "oblique.seg.nrrd was changed" in job.output
    assert (root / "reversed.rtstruct.dcm").exists() and (root / "reversed.seg.dcm").read_bytes() == untouched

    (root / ".rankwise/reversed.seg.dcm.sha256").unlink()
    error = predict("in", overlap=0.25, **everything).error
    assert "1 of the cases failed" in error and "reversed.seg.dcm exists and is no prediction" in error
    assert (root / "oblique.seg.nrrd").read_text() == "corrected"
