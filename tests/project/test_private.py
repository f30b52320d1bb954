"""What shows or names a patient is for its owner alone, whatever the umask."""

import os

import pytest

from rankwise.bundle.options import read_options
from rankwise.segmentation.report.outputs import Outputs
from rankwise_tools.data.preview import preview
from rankwise_tools.results.report import report


@pytest.fixture(autouse=True)
def _open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(*paths):
    return {path.stat().st_mode & 0o777 for path in paths}


def test_slices(dataset, reference_run, tmp_path):
    report(str(reference_run), output=tmp_path / "report.html")
    preview("dynunet_ddp", str(dataset), quick=True, patches=1, output_dir=tmp_path)
    pages = tmp_path / "report.html", tmp_path / "preview.html", reference_run / "report.html"
    assert modes(*pages, reference_run / "validation.json") == {0o600}


@pytest.mark.parametrize(("kind", "mode"), [("dicom_seg", 0o600), ("rtstruct", 0o600), ("seg.nrrd", 0o666)])
def test_masks_that_name_the_patient(kind, mode, tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.segmentation.report.outputs._encoder", lambda kind: None)
    monkeypatch.setattr(Outputs, "_encode", lambda *arguments: b"mask")
    outputs = Outputs(tmp_path, read_options(output_format=[kind]))
    outputs.write({"name": "a", "geometry": {}}, kind, type("Model", (), {"labels": None}), "model", "origin")
    assert modes(outputs.path("a", kind)) == {mode}


def test_converted_cases(tmp_path):
    pytest.importorskip("nrrd"), pytest.importorskip("pydicom")
    import dicom_phantoms
    from converting import convert

    dicom_phantoms.write_patient(tmp_path / "export")
    assert modes(*convert(tmp_path / "export").succeed().folder.rglob("*.nii.gz")) == {0o600}
