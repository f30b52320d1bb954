"""Predicting for a folder."""

import re
import shutil

import nibabel as nib
import numpy as np
import pytest

import forms
import harness
from rankwise_tools.data.phantoms import organ, save

IMAGE = organ(0, (15, 27, 13))[0]
AFFINE = forms.tilted(np.diag([1.1, 0.9, 1.3, 1]))


@pytest.fixture
def predict(reference_run, tmp_path):
    def run(output="out", **flags):
        flags = {"checkpoint": reference_run / "models/model.pt", "precision": "fp32", **flags}
        return harness.start("inference", tmp_path / "in", tmp_path / output, **flags).wait()

    return run


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.nii.gz")}


def test_the_same_anatomy_gets_the_same_prediction_in_any_axis_order_and_file_form(predict, tmp_path):
    pytest.importorskip("SimpleITK")
    (tmp_path / "in").mkdir()
    stored = {
        form: forms.turned(IMAGE, AFFINE, codes)
        for form, codes in zip(("nii.gz", "pair", "nifti2", "nrrd", "mha", "capitals"), forms.ORIENTATIONS, strict=True)
    }
    for form, (array, affine) in stored.items():
        forms.FILES[form](tmp_path / "in" / f"as {form} #1", array, affine)
    stored["DICOM"] = IMAGE, AFFINE
    forms.write_dicom(tmp_path / "in/as DICOM #1", IMAGE, AFFINE)
    predict(ranks=2, tta="true").succeed()
    results = []
    for form, (array, affine) in stored.items():
        mask = nib.load(tmp_path / "out" / f"as {form} #1.nii.gz")
        assert (mask.shape, mask.get_data_dtype()) == (array.shape, np.uint8)
        np.testing.assert_allclose(mask.affine, affine, atol=1e-4)
        results.append(forms.turned(np.asarray(mask.dataobj), affine, "RAS")[0])
    assert len(np.unique(results[0])) > 1
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bad_files_are_listed_at_the_end_and_a_second_run_does_only_what_is_missing(predict, ranks, tmp_path):
    for name in ("a", "cut", "deleted", "damaged", "replaced", "z"):
        save(tmp_path / f"in/{name}.nii.gz", IMAGE, AFFINE)
    (tmp_path / "in/cut.nii.gz").write_bytes((tmp_path / "in/a.nii.gz").read_bytes()[:3000])
    save(tmp_path / "in/two.nii.gz", np.stack([IMAGE, IMAGE], -1), AFFINE)
    save(tmp_path / "in/fine.nii.gz", IMAGE, np.diag([0.2, 0.2, 0.2, 1]))
    save(tmp_path / "in/huge.nii.gz", IMAGE, np.diag([1000, 1000, 1000, 1]))
    job = predict(ranks=ranks)
    assert re.search(r"3 of the cases failed.*cut: .*truncated.*huge: .*limit.*two: .*2 channels", job.error, re.S)
    assert "fine: its spacing [0.2, 0.2, 0.2] mm is far from the training data's" in job.output
    assert harness.status(job.folder)["state"] == "failed"
    before = stamps(job.folder)
    assert sorted(before) == [f"{name}.nii.gz" for name in ("a", "damaged", "deleted", "fine", "replaced", "z")]

    for name in ("cut", "two", "huge", "replaced"):
        save(tmp_path / f"in/{name}.nii.gz", IMAGE[::-1], AFFINE)
    (job.folder / "deleted.nii.gz").unlink()
    (job.folder / "damaged.nii.gz").write_bytes((job.folder / "a.nii.gz").read_bytes()[:-20])
    assert "Wrote 6 predictions" in predict().succeed().output
    untouched = stamps(job.folder).items() & before.items()
    assert sorted(name for name, _ in untouched) == ["a.nii.gz", "fine.nii.gz", "z.nii.gz"]


def test_other_options_predict_again_and_nobodys_image_is_overwritten(predict, tmp_path):
    save(tmp_path / "in/a.nii.gz", IMAGE, AFFINE)
    save(tmp_path / "in/b.nii.gz", IMAGE, AFFINE)
    predict().succeed()
    shutil.copy(tmp_path / "in/b.nii.gz", tmp_path / "out")
    job = predict(overlap=0.25)
    assert "Wrote 1 prediction to" in job.output
    assert re.search("b: .* is no prediction. Choose another output_dir", job.error)
    assert (tmp_path / "out/b.nii.gz").read_bytes() == (tmp_path / "in/b.nii.gz").read_bytes()
    before = stamps(tmp_path / "in")
    assert "2 of the cases failed" in predict("in").error
    assert stamps(tmp_path / "in") == before
