"""Corrected predictions become training cases, and the rounds stay comparable."""

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest

import forms
import harness
from drafting import data_of, edited, predict
from rankwise import UserError
from rankwise.segmentation.data import drafts, images, splits
from rankwise.segmentation.data.data import Expected
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.formats.segmentation import Segment, Segmentation
from rankwise_tools.data.phantoms import organ, save, write_brats
from rankwise_tools.reviewing.accept import accept

pytest.importorskip("nrrd")
sitk = pytest.importorskip("SimpleITK")

CASES = forms.organs(7)
SPLIT = [{"train": sorted({*CASES} - {*list(CASES)[k::3]}), "val": list(CASES)[k::3]} for k in range(3)]
AFFINE = forms.tilted(np.diag([1.1, 0.9, 1.3, 1]))


def write_scans(folder, names, seed=100):
    for index, name in enumerate(names):
        save(folder / f"{name}.nii.gz", organ(seed + index, (12, 13, 14))[0], AFFINE)
    return folder


def correct(folder, masks, *names):
    for name in names:
        save(folder / f"{name}.nii.gz", edited(masks[name][0]), masks[name][1])


def one_round(tmp_path, corrected, right=(), seed=100, **options):
    folder = tmp_path / f"pred{seed}"
    masks = predict(write_scans(tmp_path / f"scans{seed}", [*corrected, *right], seed), folder)
    correct(folder, masks, *corrected)
    return accept(folder, tmp_path / "data", cases=",".join(right), **options)


def contents(folder):
    return {name: (folder / name).read_bytes() for name in harness.files_in(folder)}


def sides(split, name):
    return [next((side for side in fold if name in fold[side]), None) for fold in split]


def case_of(root, name, **options):
    data = data_of(root, **options)
    case = next(case for case in data.listing.cases if case.name == name and data.checked)
    channels = images.read_channels(case.image, case.channels)[0]
    return np.stack([one.array[0] for one in channels]), images.read_label(case.label).array[0]


@pytest.fixture
def root(tmp_path):
    forms.decathlon(tmp_path / "data", CASES)
    return tmp_path / "data"


@pytest.mark.parametrize("layout", forms.LAYOUTS)
def test_two_rounds_in_any_layout_move_no_case_and_change_no_file(layout, tmp_path):
    (root := tmp_path / "data").mkdir()
    options = forms.LAYOUTS[layout](root, CASES, SPLIT)
    options = options if isinstance(options, dict) else {}
    split, files = data_of(root, **options).checked.split, contents(root)
    for seed, corrected, right in ((100, ["north", "south"], ["east"]), (200, ["above", "west"], ["below"])):
        done = one_round(tmp_path, corrected, right, seed, **options)
        assert (done.corrected, done.unchanged) == (corrected, right)
        new = data_of(root, **options).checked.split
        assert splits.without(new, [*corrected, *right]) == split
        assert {*sides(new, right[0])} == {"train"}
        for name in corrected:
            assert None not in sides(new, name) and sides(new, name).count("val") == (len(split) > 1)
        assert files.items() <= contents(root).items()
        split, files = new, contents(root)
    again = accept(tmp_path / "pred100", root, cases="east", **options)
    assert (again.folder, again.already_there) == (None, ["east", "north", "south"]) and contents(root) == files


def test_a_reused_split_takes_in_new_cases_but_not_those_that_its_run_left_out(root, tmp_path):
    (tmp_path / "run/models").mkdir(parents=True)
    path, (last, *_) = tmp_path / "run/split.json", reversed(CASES)
    path.write_text(json.dumps(earlier := splits.without(SPLIT, [last])))
    one_round(tmp_path, ["north"], ["east"])
    for cases_of_run, is_new in ((6, True), (7, False)):
        (tmp_path / "run/models/plan.json").write_text(json.dumps({"data": {"cases": cases_of_run}}))
        split = data_of(root, split=path).checked.split
        assert splits.without(split, [last, "north", "east"]) == earlier
        assert sorted(sides(split, "north")) == ["train", "train", "val"] and {*sides(split, "east")} == {"train"}
        assert (None not in sides(split, last)) == is_new


def test_an_uncorrected_mask_is_never_scored(root, tmp_path):
    one_round(tmp_path, ["north"], ["east"])
    (path := tmp_path / "mine.json").write_text(json.dumps([{"train": list(CASES), "val": ["east", "north"]}]))
    assert [case["name"] for case in data_of(root, split=path, score_seen=True).validation] == ["north"]
    foreign = Expected(split=tmp_path / "absent.json", seen=["other"])
    for options in ({"fold": "auto"}, {"fold": "all", "score_seen": True}):
        assert [case["name"] for case in data_of(root, expected=foreign, **options).evaluation] == [*CASES, "north"]
    listed = data_of(root, expected=foreign, fold="auto", datalist=root / "dataset.json")
    assert [case["name"] for case in listed.evaluation] == list(CASES)


def test_a_patients_scans_stay_together_over_rounds(tmp_path):
    forms.decathlon(tmp_path / "data", {f"patient{n}_frame01": case for n, case in enumerate(CASES.values())})
    before = data_of(tmp_path / "data").checked.split
    one_round(tmp_path, ["patient0_frame09", "patient20_frame01"], ["patient1_frame09", "patient21_frame01"])
    one_round(tmp_path, ["patient20_frame09", "patient21_frame09"], seed=200)
    data = data_of(tmp_path / "data")
    split = data.checked.split
    assert all(sides(split, name) == sides(before, name) for name in splits.names_in(before))
    for patient in (0, 20, 21):
        assert sides(split, f"patient{patient}_frame09") == sides(split, f"patient{patient}_frame01")
    assert sides(split, "patient1_frame09") == [{"train": "train"}.get(s) for s in sides(split, "patient1_frame01")]
    assert not splits.parted(split, data.checked.families)


def by_itk(path, mask, affine):
    """As ITK-SNAP saves: another type, and nothing of our header."""
    save(scratch := path.parent.parent / "scratch.nii", mask, affine)
    sitk.WriteImage(sitk.Cast(sitk.ReadImage(scratch), sitk.sitkUInt16), path)


def by_slicer(path, mask, affine, names=("Segment_1", "Segment_2"), values=(1, 2)):
    """Cropped to what is drawn."""
    from rankwise.segmentation.formats import seg_nrrd

    part, shifted = np.array([0, *values], np.uint8)[mask[2:10, 3:8, 4:10]], affine.copy()
    shifted[:, 3] = affine @ [2, 3, 4, 1]
    segments = [Segment(name, [value], (0, 0, 0)) for name, value in zip(names, values, strict=True)]
    path.write_bytes(seg_nrrd.encode(Segmentation(part, shifted, segments, path, "")))


SAVERS = {
    "ITK-SNAP": (".nii.gz", by_itk),
    "as NRRD": (".nrrd", by_itk),
    "turned floats": (".nii", lambda path, *both: save(path, *forms.turned(both[0].astype("f4"), both[1], "PIR"))),
    "cropped": (".nii.gz", lambda path, mask, to: nib.save(nib.Nifti1Image(mask, to).slicer[2:11, 1:, 4:], path)),
    "Slicer": (".nii.seg.nrrd", by_slicer),
    "Slicer, renumbered": (".seg.nrrd", lambda *given: by_slicer(*given, names=("A", "b "), values=(5, 1))),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_only_voxels_make_a_correction(saver, root, tmp_path):
    (ending, write), folder = SAVERS[saver], tmp_path / "pred"
    masks = predict(write_scans(tmp_path / "scans", ["changed", "resaved", "untouched"]), folder)
    write(folder / f"changed{ending}", edited(masks["changed"][0]), AFFINE)
    write(folder / f"resaved{ending}", *masks["resaved"])
    done = accept(folder, root)
    assert (done.corrected, done.unchanged) == (["changed"], [])
    scan = nib.load(tmp_path / "scans/changed.nii.gz").get_fdata()
    np.testing.assert_equal(case_of(root, "changed"), (scan[None], edited(masks["changed"][0])))
    assert accept(folder, root, cases=["resaved", "changed"]).unchanged == ["resaved"]
    assert not any(path.stat().st_mode & 0o077 for path in root.glob("accepted/*/*/*/*.nii.gz"))


@pytest.mark.parametrize("codes", [(0, 0), (1, 2)])
def test_a_scan_that_itk_places_elsewhere(codes, root, tmp_path):
    scan = nib.Nifti1Image(organ(9, (13, 13, 13))[0], None)
    scan.set_qform(np.diag([-1, 1, 1, 1]), codes[0])
    scan.set_sform(np.eye(4), codes[1])
    (tmp_path / "scans").mkdir()
    nib.save(scan, tmp_path / "scans/north.nii.gz")
    ((mask, _),) = predict(tmp_path / "scans", tmp_path / "pred").values()
    drawn = sitk.GetImageFromArray(edited(mask).T)
    drawn.CopyInformation(sitk.ReadImage(tmp_path / "scans/north.nii.gz"))
    sitk.WriteImage(drawn, tmp_path / "pred/north.nii.gz")
    accept(tmp_path / "pred", root)
    np.testing.assert_equal(case_of(root, "north")[1], edited(mask))


def test_a_list_of_ones_own_does_not_validate_on_predictions_either(tmp_path):
    masks = predict(write_scans(tmp_path / "scans", ["east", "north", "south", "west"]), tmp_path / "pred")
    correct(tmp_path / "pred", masks, "north", "south")
    (tmp_path / "list.csv").write_text("image,label" + "".join(f"\nscans/{n}.nii.gz,pred/{n}.nii.gz" for n in masks))
    split = data_of(tmp_path).checked.split
    assert sorted(name for fold in split for name in fold["val"]) == ["north", "south"]
    assert {*sides(split, "east"), *sides(split, "west")} == {"train"}


def test_a_corrected_mask_among_the_scans_is_no_scan(tmp_path):
    masks = predict(write_scans(tmp_path, ["north_0000"]), tmp_path)
    correct(tmp_path, masks, "north")
    assert [*predict(tmp_path, tmp_path / "second", output_dir=tmp_path)] == ["north"]
    assert len(drafts.read(tmp_path / "second", "north").files) == 1


def test_each_doubtful_case_is_refused_and_the_others_are_added(root, tmp_path, capsys):
    names = ["good", "replaced", "shifted", "stray", "twice", "unnamed"]
    scans, folder = write_scans(tmp_path / "scans", names), tmp_path / "pred"
    shutil.copy(next(root.glob("images*/*")), scans / "known.nii.gz")
    masks = predict(scans, folder)
    correct(folder, masks, "good", "known", "replaced", "twice")
    mask = masks["good"][0]
    write_scans(scans, ["replaced"], seed=7)
    save(folder / "shifted.nii.gz", mask, AFFINE @ np.diag([1, 1, 0.5, 1]))
    save(folder / "stray.nii.gz", mask * 3, AFFINE)
    save(folder / "twice.nii", mask[::-1], AFFINE)
    save(folder / "good_final.nii.gz", mask, AFFINE)
    by_slicer(folder / "unnamed.seg.nrrd", mask, AFFINE, names=("a", "Segment_1"))
    with pytest.raises(UserError, match="Did you mean good"):
        accept(folder, root, cases="god")
    with pytest.raises(UserError, match="6 cases were not added") as error:
        accept(folder, root)
    causes = "has this scan already", "not the one that was", "on the grid", "values [3, 6]", "differ", "'Segment_1'"
    assert all(cause in line for cause, line in zip(causes, str(error.value).splitlines()[1:], strict=True))
    assert "good_final.nii.gz" in capsys.readouterr().out
    assert [*data_of(root).checked.records] == [*CASES, "good"]


def test_a_taken_name_a_second_correction_and_moved_scans(root, tmp_path):
    first = next(iter(CASES))
    assert one_round(tmp_path, [first], ["east"]).corrected == [f"{first}_round1"]
    np.testing.assert_equal(case_of(root, first)[1], CASES[first][1])
    mask = edited(case_of(root, "east")[1])
    save(tmp_path / "pred100/east.nii.gz", mask, AFFINE)
    predict(tmp_path / "scans100", tmp_path / "other")
    (tmp_path / "scans100").rename(moved := tmp_path / "moved")
    with pytest.raises(UserError, match="Pass --images"):
        accept(tmp_path / "pred100", root)
    assert accept(tmp_path / "pred100", root, images=moved).corrected == ["east"]
    assert accept(tmp_path / "other", root, cases="east", images=moved).already_there == ["east"]
    np.testing.assert_equal(case_of(root, "east")[1], mask)
    assert {*sides(data_of(root).checked.split, "east")} == {"train"}


def test_images_without_labels_may_leave_the_test_cases(tmp_path):
    forms.nnunet(root := tmp_path / "data", CASES)
    masks = predict(write_scans(root / "imagesTs", ["north", "south"]), folder := tmp_path / "pred")
    correct(folder, masks, "north")
    accept(folder, root)
    correct(folder, masks, "south")
    save(root / "labelsTs/south.nii.gz", *masks["south"])
    with pytest.raises(UserError, match="south: it has the image or the patient of a test case"):
        accept(folder, root)
    assert [case.name for case in data_of(root, fold="all").part("train")] == [*CASES, "north"]


def test_channels_and_classes_go_by_name(tmp_path):
    root, scans, folder = tmp_path / "data", tmp_path / "scans", tmp_path / "pred"
    description = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "b": 1, "c": 2, "a": 7}}
    for name, (image, label, affine) in CASES.items():
        save(root / f"images/{name}.nii.gz", np.stack([image, -image], -1), affine)
        save(root / f"labels/{name}.nii.gz", label, affine)
    (root / "dataset.json").write_text(json.dumps(description))
    write_scans(scans, ["north_0000", "north_0001"])
    correct(folder, masks := predict(scans, folder, channels=["adc", "t2"]), "north")
    accept(folder, root)
    channels = [nib.load(scans / f"north_000{index}.nii.gz").get_fdata() for index in (1, 0)]
    np.testing.assert_equal(case_of(root, "north"), (channels, np.array([0, 7, 1])[edited(masks["north"][0])]))
    assert data_of(root).undrawn(data_of(root).checked.labels) == {"north": ["c"]}
    predict(scans, tmp_path / "other", channels=["CT", "PET"])
    with pytest.raises(UserError, match="channels"):
        accept(tmp_path / "other", root, cases="north")


@pytest.mark.parametrize("coding", ["brats2021", "decathlon"])
def test_brats_in_another_coding(coding, tmp_path):
    root, folder = write_brats(tmp_path / "data", 3, coding, (24, 24, 20)), tmp_path / "pred"
    scans, own = write_brats(tmp_path / "scans", 1, "brats2023", (20, 20, 20)), Labels.of_brats("brats2023")
    masks = predict(scans, folder, own, ["FLAIR", "T1ce", "T1", "T2"], "brats")
    correct(folder, masks, *masks)
    (name,) = accept(folder, root).corrected
    label = Labels.of_brats(coding).to_values(own.to_indices(edited(masks[name][0])))
    files = {
        kind: nib.load(scans / name / f"{name}-{kind}.nii.gz").get_fdata() for kind in ("t2f", "t1c", "t1n", "t2w")
    }
    np.testing.assert_equal(case_of(root, name, kind="brats"), (list(files.values()), label))
    if coding == "decathlon":
        np.testing.assert_equal(case_of(root, name)[0], [files[kind] for kind in ("t2f", "t1n", "t1c", "t2w")])


def test_dicom_joins_its_patient_in_a_converted_dataset_that_also_grows(tmp_path):
    dicom = pytest.importorskip("dicom_phantoms")
    pytest.importorskip("highdicom")
    from rankwise.segmentation.formats import dicom_seg, rtstruct
    from rankwise_tools.convert.command import convert

    source, root, folder = tmp_path / "source", tmp_path / "data", tmp_path / "pred"
    for number in range(5):
        dicom.write_patient(source / str(number), number, (12, 12, 12))
    convert(str(source), output_dir=str(root), num_workers="1")
    before = data_of(root).checked.split
    scans = {name: organ(seed, (12, 13, 14))[0] for seed, name in enumerate(("again", "same", "seg"))}
    for name, image in scans.items():
        dicom.write_series(tmp_path / "scans" / name, image, dicom.placement(), dicom.study("MRN-4702"))
    labels = data_of(root).checked.labels
    masks = predict(tmp_path / "scans", folder, labels, ["CT"])
    segments = [Segment(name, values, (0, 0, 0)) for name, values in labels.classes.items()]
    for file, form in (("again.rtstruct", rtstruct), ("same.rtstruct", rtstruct), ("seg.seg", dicom_seg)):
        mask, affine = masks[name := file.partition(".")[0]]
        found = Segmentation(mask if name == "same" else edited(mask), affine, segments, tmp_path / "scans" / name, "m")
        (folder / f"{file}.dcm").write_bytes(form.encode(found))
    names = {"accepted_00001": "again", "accepted_00002": "seg"}
    assert accept(folder, root).corrected == [*names] == accept(folder, root).already_there
    assert json.loads((root / "private/round_1.json").read_text()) == names
    for number in (5, 6):
        dicom.write_patient(source / str(number), number, (12, 12, 12))
    convert(str(source), output_dir=str(root), num_workers="1")
    split = data_of(root).checked.split
    assert splits.without(split, [*names, "case_00006", "case_00007"]) == before
    assert "val" in sides(split, "case_00006")
    for name, own in names.items():
        np.testing.assert_equal(case_of(root, name), (scans[own][None], edited(masks[own][0])))
        assert sides(split, name) == sides(split, "case_00003")
    assert not any(word in (root / "accepted/round_1/accepted.json").read_text() for word in ("MRN", "again"))


@pytest.mark.slow
def test_one_round(dataset, reference_run, tmp_path):
    root, folder = shutil.copytree(dataset, tmp_path / "data"), tmp_path / "pred"
    scans = write_scans(tmp_path / "scans", ["east", "north", "south", "west"])

    def run(task, model, data, output):
        return harness.start(task, data, output, checkpoint=model / "models/model.pt", precision="fp32").succeed()

    run("inference", reference_run, scans, folder)
    for name in ("north", "south"):
        by_itk(folder / f"{name}.nii.gz", organ(7, (12, 13, 14))[1], AFFINE)
    by_itk(folder / "west.nii.gz", np.asarray(nib.load(folder / "west.nii.gz").dataobj), AFFINE)
    saved = {name: (folder / f"{name}.nii.gz").read_bytes() for name in ("north", "south", "west")}
    harness.command("accept", folder, "--dataset_dir", root, "--cases", "east").succeed()

    second = harness.train(root, tmp_path / "second", split=reference_run / "split.json").succeed().folder
    old, new = (json.loads((one / "split.json").read_text()) for one in (reference_run, second))
    assert splits.without(new, ["east", "north", "south"]) == old and {*sides(new, "east")} == {"train"}
    assert "val" in sides(new, "north") and "west" not in splits.names_in(new)
    with open(run("evaluate", reference_run, root, tmp_path / "scores").folder / "cases.csv") as file:
        assert sorted({row["case"] for row in csv.DictReader(file)}) == new[0]["val"]

    assert "Wrote 1 prediction to" in run("inference", second, scans, folder).output
    assert "\nnorth," in (folder / "volumes.csv").read_text()
    assert saved == {name: (folder / f"{name}.nii.gz").read_bytes() for name in saved}
    assert accept(folder, root).already_there == ["north", "south"]
    slicer = harness.start("inference", scans, folder, checkpoint=second / "models/model.pt", output_format="seg.nrrd")
    assert "north.seg.nrrd: this is the model's mask, without your edits in north.nii.gz" in slicer.succeed().output


def test_a_correction_that_was_replaced_is_not_taken_for_the_present_one(root, tmp_path):
    one_round(tmp_path, ["north"], [])
    path = tmp_path / "pred100/north.nii.gz"
    first, second = path.read_bytes(), np.roll(case_of(root, "north")[1], 1, axis=0)
    save(path, second, AFFINE)
    assert accept(path.parent, root).corrected == ["north"]
    path.write_bytes(first)
    with pytest.raises(UserError, match="has replaced it"):
        accept(path.parent, root)
