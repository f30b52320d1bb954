"""One patient's scans stay in one fold."""

import pytest

from rankwise.errors import UserError
from rankwise.segmentation.data import kinship, splits
from rankwise.segmentation.data.listing import Case


def grouped(names, pattern=None):
    cases = [Case(name, []) for name in names]
    kinship.assign_patients(cases, pattern)
    return cases


@pytest.mark.parametrize("pattern", [r"^(sub-\d+)_", r"sub-\d+", None])
def test_a_patients_scans_stay_in_one_fold(pattern):
    cases = grouped(
        [f"sub-{patient}_visit-{visit}" for patient in range(11) for visit in range(1 + patient % 3)], pattern
    )
    split = splits.nnunet_split(cases)
    assert sorted(name for fold in split for name in fold["val"]) == sorted(case.name for case in cases)
    for fold in split:
        trained, held_out = ({name.partition("_")[0] for name in fold[side]} for side in ("train", "val"))
        assert not trained & held_out
        assert len(held_out) in (2, 3)


@pytest.mark.parametrize(
    "form",
    [
        *("patient{patient:03}_frame{scan:02}", "Site A Patient_{patient}_E{scan}", "sub-x{patient}_ses-{scan}_T1w"),
        *("o'neil{patient}_visit{scan}", "{patient}_2021-03-0{scan}", "2021030{scan}_P{patient}"),
        *("case{patient:02}_{word}", "P{patient}{word}", "liver_{patient}_{scan}", "study7_{patient:03}-scan{scan}"),
        "BraTS-GLI-{patient:05}-00{scan}",
    ],
)
def test_names_that_share_a_patient(form):
    scans = dict(enumerate(["ED", "ES", "post"], 1))
    patients = {form.format(patient=n, scan=scan, word=word): n for n in range(12) for scan, word in scans.items()}
    cases = grouped(patients)
    assert len({(case.group, patients[case.name]) for case in cases}) == len({case.group for case in cases}) == 12
    assert len({case.group for case in grouped(patients, ".+")}) == 36


@pytest.mark.parametrize(
    "form",
    [
        *("hippocampus_{n:03}", "pt_{n:03}", "img{n:04}", "BraTS2021_{n:05}", "Brats18_2013_{n}_1", "sub-{n}_ses-1"),
        *("BraTS-GLI-{n:05}-000", "PAT_202{site}_{n}", "site{site}_patient{n}", "site{site}_20{n:02}0304", "frame{n}"),
    ],
)
def test_names_that_share_no_patient(form):
    sites = 3 if "0304" in form else 6  # a date after each of many numbers is a patient's visit
    cases = grouped(form.format(n=n, site=n % sites) for n in range(40))
    assert len({*kinship.families(cases, {}).values()}) == 40


def test_a_patient_is_one_however_the_id_was_typed():
    alike = [["Patient A", "patient a", "PATIENT_A ", "patientA"], ["007", "7"], ["P-01", "p1"], ["1-23", "1 / 023"]]
    spellings = [*alike, ["12-3"], ["123"], ["70"], ["患者 一", "患者一"], ["-"], ["?"]]
    cases = [Case(f"{n} {id}", [], group=id) for n, ids in enumerate(spellings) for id in ids]
    families = kinship.families(cases, {})
    assert len({(name.split()[0], family) for name, family in families.items()}) == len({*families.values()}) == 10


def test_a_copy_ties_two_patients():
    cases = [Case(name, [], group=name[0]) for name in ("a1", "a2", "b1", "b2", "c1")]
    assert list(kinship.families(cases, {"a2": "x", "b1": "x"}).values()).count("a1") == 4


@pytest.mark.parametrize("patients", [2, 3, 4])
def test_every_fold_validates_however_few_the_patients(patients):
    split = splits.nnunet_split([Case(str(n), [], group=f"p{n % patients}") for n in range(12)])
    assert [len(fold["val"]) for fold in split] == [12 // patients] * patients


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("^p", "match the case q1")])
def test_a_wrong_group_pattern(pattern, message):
    with pytest.raises(UserError, match=message):
        grouped(["p1", "q1"], pattern)
