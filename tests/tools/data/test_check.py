"""`rankwise check`, and the same checks in training."""

import json
import re
import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest

import forms
import harness
from harness import command
from rankwise.bundle.options import read_options
from rankwise.errors import UserError
from rankwise.segmentation.data import survey
from rankwise.segmentation.data.data import Data
from rankwise_tools.arguments import as_flags
from rankwise_tools.data import phantoms
from rankwise_tools.data.check import check


def spoil(root):
    """Write a dataset in which each case below has a fault of its own. Returns what must be said of each."""
    cases = forms.organs(20)
    image, label, affine = cases["case_000"]
    cases["unknown_value"] = (image + 1, np.where(label == 2, 9, label), affine)
    cases["two_channels"] = (np.stack([image, image], -1), label, affine)
    cases["coarse"] = (image + 2, label, np.diag([10, 10, 10, 1]))
    cases["bright"] = (image * 1000.0, label, affine)  # no fault, since it is z-scored
    cases["blank"] = (image * 0, label, affine)
    cases["blended_label"] = (image + 3, label / 3, affine)
    cases["twin"] = cases["case_001"]
    for offset, name in enumerate(("no_image", "no_label", "cut", "garbage", "shifted", "cropped"), start=4):
        cases[name] = (image + offset, label, affine)
    forms.decathlon(root, cases)
    (root / "imagesTr/no_image.nii.gz").unlink()
    (root / "labelsTr/no_label.nii.gz").unlink()
    (root / "imagesTr/cut.nii.gz").write_bytes((root / "imagesTr/cut.nii.gz").read_bytes()[:2000])
    (root / "imagesTr/garbage.nii.gz").write_text("<html>403</html>")
    phantoms.save(root / "labelsTr/shifted.nii.gz", label, affine + 3 * np.eye(4, k=3))
    phantoms.save(root / "labelsTr/cropped.nii.gz", label[1:], affine)
    held_out = ["twin", "case_002"]
    (root / "splits_final.json").write_text(json.dumps([{"train": sorted({*cases} - {*held_out}), "val": held_out}]))
    return [
        r"error: no_image: .*imagesTr/no_image.nii.gz does not exist. Restore it",
        r"error: no_label: .*labelsTr/no_label.nii.gz does not exist. Restore it",
        r"error: cut: .* is truncated .* Copy or export the file again",
        r"error: garbage: .* is not a NIfTI file.* Copy or export the file again",
        r"error: shifted: .* different grids. Resample",
        r"error: cropped: .*\(14, 18, 14\).*\(13, 18, 14\).* different grids. Resample",
        r"error: unknown_value: .* unknown label values \[9\].* Correct it",
        r"error: blended_label: .* not whole numbers.* Resample labels with nearest neighbour",
        r"error: two_channels: it has 2 channels instead of 1. Give",
        r"warning: dataset: .*twin and case_001, so 1 validation case is left out",
        r"warning: coarse: its spacing \[10.0, 10.0, 10.0\] mm .* Check its header",
        r"warning: blank: its MRI intensity .* Check its scaling",
    ]


def test_one_check_names_twelve_different_faults_and_training_refuses_the_same(tmp_path):
    expected = spoil(tmp_path / "data")
    job = command("check", tmp_path / "data", "--quick", "--output", tmp_path / "plan.json")
    assert job.codes == [1]
    assert [line for line in expected if not re.search(line, job.output)] == [], job.output
    assert "Errors: 9. Warnings: 3." in job.output
    assert job.output.index("Check its scaling") < job.output.index("Plan, without the cases that have errors")
    assert not (tmp_path / "plan.json").exists()
    refusal = harness.train(tmp_path / "data", tmp_path / "run").wait().error
    assert sorted(re.findall(r"^error: (.*)", job.output, re.M)) == sorted(re.findall(r"^  (.*)", refusal, re.M))


def test_the_plan_is_the_one_that_training_makes_and_can_be_passed_to_it(dataset, reference_run, tmp_path):
    plan = tmp_path / "2024.10 #1.json"
    job = command("check", dataset, "--global_batch_size", 4, "--output", plan, "--cache_dir", tmp_path / "cache")
    assert job.codes == [0], job.output
    for shown in (
        r"cases +10",
        r"lesion = 2, in 10 cases",
        r"folds +8 \+ 2",
        "0 of 10 cases are there",
        "there is room",
    ):
        assert re.search(shown, job.output), job.output
    ours, theirs = json.loads(plan.read_text()), json.loads((reference_run / "models/plan.json").read_text())
    theirs["network"]["filters"] = ours["network"]["filters"]  # which the tests' overlay shrinks
    del theirs["data"]["seen"], theirs["data"]["calibration"]
    assert ours == theirs
    harness.train(dataset, tmp_path / "run", plan=plan).succeed()
    assert harness.losses(tmp_path / "run") == harness.losses(reference_run)


def check_on_a_full_disk(*words):
    shutil.disk_usage = lambda path: SimpleNamespace(free=1000)
    harness.cli_main(["check", *map(str, words)])


def test_warnings_alone_leave_the_status_zero(tmp_path):
    cases = forms.organs(6)
    cases["case_002"][1][0, 0, 0] = 7
    forms.folders(tmp_path, cases)
    job = harness.start_ranks(check_on_a_full_disk, tmp_path, "--quick").succeed()
    assert "warning: case_002: it has the label values [7]" in job.output
    assert re.search(r"warning: cache: .* its disk lacks. Set cache_dir", job.output)


@pytest.mark.parametrize(("modality", "scheme", "warnings"), [("MRI", None, 0), ("CT", None, 1), ("MRI", "none", 1)])
def test_a_scale_is_doubted_only_where_normalisation_keeps_it(reference_run, tmp_path, modality, scheme, warnings):
    cases = forms.organs(5)
    cases["case_003"] = (cases["case_003"][0] * 100.0, *cases["case_003"][1:])
    forms.decathlon(tmp_path / "data", cases, labels=("background", "organ", "lesion"))
    flags = {"modality": modality}
    if scheme:
        plan = json.loads((reference_run / "models/plan.json").read_text())
        flags["plan"] = tmp_path / "plan.json"
        flags["plan"].write_text(json.dumps({**plan, "normalization": [{"scheme": scheme}]}))
    checked = command("check", tmp_path / "data", "--quick", *as_flags(flags)).succeed()
    trained = harness.train(tmp_path / "data", tmp_path / "run", epochs=1, steps_per_epoch=1, **flags).succeed()
    for job in (checked, trained):
        assert re.findall(r"(\w+): its \w+ intensity", job.output) == ["case_003"] * warnings
    assert f"Warnings: {warnings}." in checked.output and "1 cases" not in checked.output


def test_brats_is_recognised(tmp_path):
    job = command("check", phantoms.write_brats(tmp_path, 5, "brats2023", (24, 24, 20)), "--quick").succeed()
    assert re.search(r"label coding +brats2023.*bundle +swin_unetr_brats", job.output, re.S)


def test_wrong_options_and_components_show_before_training(dataset, tmp_path):
    assert "Did you mean --datalist?" in command("check", dataset, "--data_list", "x.csv").error
    assert "no fold 7" in command("check", dataset, "--quick", "--fold", "7").output
    (tmp_path / "mine.json").write_text('{"loss": {"_target_": "DiceFocalLoss", "gama": 2}}')
    job = command("check", dataset, "--quick", "--overlay", tmp_path / "mine.json")
    assert job.codes == [1]
    assert re.search("error: config: .*gama", job.output), job.output
    with pytest.raises(UserError, match="is no plan"):
        check(str(dataset), output=str(tmp_path / "mine.json"))


def test_only_changed_files_are_read_again(dataset, tmp_path, monkeypatch):
    def inspect(root):
        return Data(read_options(dataset_dir=root, cache_dir=tmp_path / "cache")).inspection

    def noted(case):
        (tmp_path / "read" / case.name).touch()  # a file, since this may run in a worker
        return measure(case)

    before, measure = inspect(dataset), survey.measure
    moved = shutil.copytree(dataset, tmp_path / "moved")
    (tmp_path / "read").mkdir()
    monkeypatch.setattr(survey, "measure", noted)
    assert inspect(moved).records == before.records
    path = moved / "labelsTr/case_004.nii.gz"
    phantoms.save(path, np.asarray(nib.load(path).dataobj) * 3, np.eye(4))
    assert [problem.case for problem in inspect(moved).problems] == ["case_004"]
    assert harness.files_in(tmp_path / "read") == ["case_004"]


def test_a_copied_split_is_reused_and_what_it_leaves_out_is_named(reference_run, tmp_path):
    forms.decathlon(tmp_path / "data", forms.organs(12))
    copy = shutil.copy(reference_run / "split.json", tmp_path)  # in its run's folder, it takes in new cases
    data = Data(read_options(dataset_dir=tmp_path / "data", split=copy, fold=2))
    saved = json.loads((reference_run / "split.json").read_text())[2]
    assert {side: [case.name for case in data.part(side)] for side in saved} == saved
    assert "2 cases are in no fold" in str(data.checked.problems[0])


def test_a_patient_on_both_sides_of_a_listed_fold_is_named(tmp_path):
    entries = forms.write_files(tmp_path, forms.organs(3))
    rows = [f"{e['image']},{e['label']},{rest}" for e, rest in zip(entries, ("0,p", "1,p", "1,q"), strict=True)]
    (tmp_path / "cases.csv").write_text("\n".join(["image,label,fold,patient", *rows]))
    (problem,) = Data(read_options(dataset_dir=tmp_path)).inspection.problems
    assert "case_000 and case_001, so 2 validation cases are left out" in str(problem)


def test_the_log_names_shared_patients_and_unused_files(tmp_path, caplog):
    names = [f"patient00{patient}_frame0{frame}" for patient in range(3) for frame in (1, 2)]
    forms.decathlon(tmp_path, dict(zip(names, forms.organs(6).values(), strict=True)))
    (tmp_path / "notes.json").write_text("[" * 100_000)
    with caplog.at_level("INFO", "rankwise"):
        split = Data(read_options(dataset_dir=tmp_path)).checked.split
    assert sorted(len(fold["val"]) for fold in split) == [2, 2, 2]
    assert "patient000_frame01 and patient000_frame02, stay together, in 3 groups" in caplog.text
    assert "dataset.json (not used: notes.json)" in caplog.text
    assert not Data(read_options(dataset_dir=tmp_path, group_pattern=r"^(patient\d+)")).checked.problems


@pytest.mark.parametrize(("modality", "channels", "doubts"), [(None, ["channel_0"], 1), (" CT. ", ["CT"], 0)])
def test_ct_that_is_not_called_so_is_noticed(modality, channels, doubts, tmp_path):
    forms.folders(tmp_path, {name: (image - 1000, *rest) for name, (image, *rest) in forms.organs(2).items()})
    found = Data(read_options(dataset_dir=tmp_path, modality=modality)).inspection
    assert found.channels == channels
    assert sum("pass --modality CT" in problem.message for problem in found.problems) == doubts
