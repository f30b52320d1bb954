"""A model that was trained on converted DICOM predicts from a hospital's folders as from the converted files."""

import json
import shutil
from dataclasses import asdict

import nibabel as nib
import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")
pytest.importorskip("highdicom"), pytest.importorskip("nrrd")

import dicom_phantoms as phantoms  # noqa: E402
import harness  # noqa: E402
from converting import convert  # noqa: E402
from rankwise import Predictor, UserError  # noqa: E402
from rankwise.bundle.options import read_options  # noqa: E402
from rankwise.segmentation.data import recipe, studies  # noqa: E402
from rankwise.segmentation.data.data import Data  # noqa: E402
from rankwise.segmentation.data.images import read_volume  # noqa: E402
from rankwise.segmentation.data.listing import Case, Listing  # noqa: E402
from rankwise.segmentation.data.recipe import Recipe, Rule  # noqa: E402

COARSE = phantoms.placement((4, 4, 4), (0, 0, 90), (20, -40, 32))


def add(folder, shared, modality="PT", description="WB", seed=0, **elements):
    values = np.random.default_rng(seed).integers(0, 900, (14, 13, 14))
    return phantoms.write_series(folder, values, COARSE, shared, modality, SeriesDescription=description, **elements)


def patient(folder, number, labelled=True, shared=None):
    shared = shared or phantoms.study(f"MRN-{4700 + number}")
    phantoms.write_patient(folder, number, (16, 28, 16), shared=shared)
    add(folder / "PET", shared, description=f"WB {shared['PatientID']}", seed=number)
    if not labelled:
        (folder / "RS.dcm").unlink()
    return shared


def names(listing):
    return [case.name for case in listing.cases]


def errors(listing):
    return {problem.case: problem.message for problem in listing.problems if problem.is_error}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Three labelled patients, a later study of the first with the very same voxels, and a new patient."""
    export = tmp_path_factory.mktemp("next") / "export"
    for number in range(4):
        patient(export / f"p{number}", number, labelled=number < 3)
    patient(export / "again", 0, False, phantoms.study("MRN-4700", StudyDate="20210101"))
    add(export / "only_mr", phantoms.study("MRN-4702", StudyDate="20220101"), "MR")
    return export, convert(export, series="PET,CT").succeed()


def test_the_dataset_says_how_its_channels_were_made_and_names_nobody(converted):
    data = converted[1]
    wanted = Recipe([Rule("PT"), Rule("CT", "", ["axial"], -1024)], grid=1)
    assert data.description["dicom"] == asdict(wanted) and "MRN" not in json.dumps(data.description)
    assert data.description["unlabelled"] == ["case_00004", "case_00005"] and data.description["numTraining"] == 3
    assert len(list(data.folder.glob("imagesTs/*.nii.gz"))) == 4 and not (data.folder / "labelsTs").exists()
    assert "MRN-4702, study 20220101: left out: it has no structures" in data.text


def test_an_unlabelled_study_costs_its_patient_no_training_case(converted):
    data = Data(read_options(dataset_dir=str(converted[1].folder), fold="all", cache_mode="off"))
    assert [case.name for case in data.part("train")] == ["case_00001", "case_00002", "case_00003"]


def test_a_study_gives_the_converted_voxels(converted):
    export, data = converted
    listing = studies.find(export, Recipe.from_json(data.description["dicom"], "it"))
    assert sorted(names(listing)) == ["again", "p0", "p1", "p2", "p3"] and not errors(listing)
    cases = {case.name: case for case in listing.cases}
    for name, file in {"p1": "imagesTr/case_00002", "p3": "imagesTs/case_00005"}.items():
        for index, channel in enumerate(cases[name].image):
            ours, theirs = read_volume(channel), read_volume(data.folder / f"{file}_{index:04d}.nii.gz")
            np.testing.assert_equal([ours.array, ours.affine], [theirs.array, theirs.affine])


def test_studies_in_one_folder_are_told_apart_and_fail_alone(tmp_path):
    for number in range(5):
        shared = patient(tmp_path / str(number), number, labelled=False)
        if number == 1:
            shutil.rmtree(tmp_path / "1/CT")
        if number == 2:
            add(tmp_path / "2/other", shared, description="not corrected")
        if number == 3:
            add(tmp_path / "3/PET", shared, FrameOfReferenceUID="1.2.3")
    (flat := tmp_path / "all").mkdir()
    for index, path in enumerate(sorted(tmp_path.glob("?/*/*.dcm"))):
        path.rename(flat / f"IM{index}")
    listing = studies.find(flat, Recipe([Rule("CT"), Rule("PT")]))
    assert names(listing) == ["all_MRN-4700", "all_MRN-4704"]
    causes = {"all_MRN-4701": "takes CT and PT", "all_MRN-4702": "ambiguous", "all_MRN-4703": "another frame"}
    assert all(cause in errors(listing)[name] for name, cause in causes.items())


def test_mr_is_chosen_by_the_training_datas_description_or_by_the_users(tmp_path):
    for number, sequences in enumerate([["T1 tra", "T2 tra 3mm"], ["T1 tra", "T2 cor"]]):
        shared = phantoms.study(f"MRN-{number}")
        for name in sequences:
            add(tmp_path / f"p{number}" / name, shared, "MR", name)
    stored = asdict(Recipe([Rule("MR", "", ["t2 tra mm"])]))
    listing = studies.find(tmp_path, recipe.for_prediction(stored, ["MR"], None))
    assert [case.image[0].series.description for case in listing.cases] == ["T2 tra 3mm"]
    assert "T2 cor" in errors(listing)["p1"]
    listing = studies.find(tmp_path, recipe.for_prediction(stored, ["MR"], ["t2"]))
    assert [case.image[0].series.description for case in listing.cases] == ["T2 tra 3mm", "T2 cor"]
    with pytest.raises(UserError, match="2 series are named"):
        recipe.for_prediction(stored, ["MR"], ["t1", "t2"])


def test_the_recipe_follows_the_order_in_which_channels_are_trained_on():
    description = {"dicom": asdict(Recipe([Rule("PT"), Rule("CT")], 1))}
    listing = Listing("", [Case("a", ["a_0000.nii.gz", "a_0001.nii.gz"], channels=[1, 0])], description)
    assert recipe.for_plan(listing) == asdict(Recipe([Rule("CT"), Rule("PT")], 0))


def trained(data, folder):
    return harness.train(data.folder, folder, fold="all", epochs=1, steps_per_epoch=2).succeed().folder


@pytest.mark.slow
def test_the_command_and_the_predictor_take_studies(converted, tmp_path):
    export, data = converted
    predictor = Predictor.load(run := trained(data, tmp_path / "RUN"), precision="fp32")
    files = sorted(data.folder.glob("imagesTs/case_00005_*"))
    wanted = predictor.probabilities(files).get_fdata()
    for image in (export / "p3", [export / "p3/PET", export / "p3/CT"]):
        np.testing.assert_array_equal(predictor.probabilities(image).get_fdata(), wanted)
    with pytest.raises(UserError, match="takes PT, CT, in that order"):
        predictor.predict([export / "p3/CT", export / "p3/PET"])
    shutil.copytree(export, new := tmp_path / "NEW")
    (new / "p1/PET/005.dcm").unlink()
    flags = {"checkpoint": run / "models/model.pt", "precision": "fp32", "output_format": "nifti,rtstruct,dicom_seg"}
    job = harness.start("inference", new, tmp_path / "out", ranks=2, **flags).wait()
    assert "1 of the cases failed" in job.error and "p1: The slices" in job.error
    assert sorted(path.name[:-7] for path in job.folder.glob("*.nii.gz")) == ["again", "p0", "p2", "p3"]
    np.testing.assert_array_equal(nib.load(job.folder / "p3.nii.gz").dataobj, predictor.predict(files).dataobj)
    ct, pet = (pydicom.dcmread(new / f"p3/{name}/000.dcm").SeriesInstanceUID for name in ("CT", "PET"))
    for kind in ("rtstruct", "seg"):
        content = (job.folder / f"p3.{kind}.dcm").read_bytes()
        assert ct.encode() in content and pet.encode() not in content
    shutil.copy(export / "p1/PET/005.dcm", new / "p1/PET")
    job = harness.start("inference", new, tmp_path / "out", series="PT,axial", **flags).succeed()
    assert "Wrote 1 prediction" in job.output


@pytest.mark.real_data
def test_a_pet_and_ct_model_of_sarcomas(real_data, tmp_path):
    data = convert(source := real_data / "sarcoma_dicom", tmp_path / "DATA", series="CT,PT").succeed()
    predictor = Predictor.load(run := trained(data, tmp_path / "RUN"), precision="fp32")
    assert "STS" not in (run / "models/plan.json").read_text()
    files = sorted(data.folder.glob(f"imagesTr/{data.cases['STS_003']}_*"))
    ours, theirs = map(predictor.predict, (source / "STS_003", files))
    assert len(np.unique(theirs.dataobj)) == 2
    np.testing.assert_equal([np.asarray(ours.dataobj), ours.affine], [np.asarray(theirs.dataobj), theirs.affine])
