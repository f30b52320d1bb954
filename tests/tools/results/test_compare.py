"""`rankwise compare`, and the intervals and tests behind it."""

import csv
import json

import numpy as np
import pytest

import record_scores
from rankwise.errors import UserError
from rankwise.files import write_json
from rankwise.segmentation.report import intervals, table
from rankwise_tools.results.compare import compare
from rankwise_tools.results.paired import p_value

RECORDED = json.loads(record_scores.RECORDED.read_text())["paired"]


def test_intervals_and_tests_are_those_of_other_implementations():
    for patients, recorded in RECORDED.items():
        first, second, who = record_scores.paired(int(patients))
        found, (low, high) = intervals.estimate((second - first)[:, None], who), recorded["interval"]
        assert (found.mean, found.patients) == (pytest.approx(np.mean(second - first)), int(patients))
        assert [found.low, found.high] == pytest.approx([low, high], abs=(high - low) / int(patients) + 1e-4)
        p = p_value((second - first)[:, None], who)
        assert p == pytest.approx(recorded["p"], abs=1e-12 if int(patients) < 16 else 0.004)
    corrected = intervals.holm([None, *(own["p"] for own in RECORDED.values())])
    assert corrected == pytest.approx([None, *(own["holm"] for own in RECORDED.values())])


@pytest.mark.parametrize(
    ("differences", "p"),
    [([0.1, 0.2, -0.3], 1), ([0, 0, 0], 1), ([0.1, 0.2, -0.3, 0.5], 10 / 16), ([0.1] * 16, 2**-15)],
)
def test_p_is_exact_for_few_patients_and_rounding_breaks_no_tie(differences, p):
    assert p_value(np.array(differences, float)[:, None], range(len(differences))) == p


def test_p_is_seeded_for_many_patients():
    differences = np.random.RandomState(0).randn(17, 1)
    assert p_value(differences, range(17)) == p_value(differences, range(17))


def test_intervals_cover_and_tests_keep_their_level_when_a_patients_cases_are_alike():
    random, who, covered, rejected = np.random.RandomState(0), np.repeat(np.arange(10), 4), [], []
    for _ in range(400):
        values = random.randn(10, 1)[who] + 0.3 * random.randn(40, 2)
        values[random.rand(40, 2) < 0.3] = np.nan
        found = intervals.estimate(values, who, resamples=1000)
        covered.append(found.low < 0 < found.high)
        rejected.append(p_value(values, who) <= 0.05)
    assert np.mean(covered) > 0.92 and 0.02 < np.mean(rejected) < 0.08


def save(path, dice, names="p{}_{}", **more):
    """`dice` has each class's scores, for two cases of each patient."""
    path.parent.mkdir(exist_ok=True)
    rows = [
        {"case": names.format(at // 2, at % 2), "class": name, "dice": value, "hd95": 1.0, "surface_dice": 1.0, **more}
        for name, values in dice.items()
        for at, value in enumerate(values)
    ]
    table.write_table(path, rows)
    return path


def compared(tmp_path, *runs, **flags):
    compare(*map(str, runs), output_dir=str(tmp_path / "out"), **flags)
    with open(tmp_path / "out/comparison.csv") as file:
        return {(row["class"], row["method"]): row for row in csv.DictReader(file)}


BASE = [0.5 + 0.02 * (at // 2) for at in range(12)]
BETTER = [value + 0.1 for value in BASE]


def test_every_form_with_gaps_an_old_table_and_names_that_stay_text(tmp_path, capsys):
    odd = "=a_&$\\b{%"
    save(tmp_path / "_old/cases.csv", {odd: BASE, "left lung": [None, None, *BASE[2:]]})
    save(tmp_path / "new/cases.csv", {odd: BETTER, "Left_Lung": [0.0, 0.0, *BASE[2:]]}, recall=0.5)
    found = compared(tmp_path, tmp_path / "_old", tmp_path / "new", group_pattern=r"p\d+")
    figures = ("mean", "patients", "difference", "paired_cases", "p", "p_holm")
    assert {key[0]: [float(row[f]) for f in figures] for key, row in found.items() if key[1] == "new"} == {
        f"'{odd}": [0.65, 6, 0.1, 12, 2 / 64, 6 / 64],
        "left lung": [0.466667, 6, 0, 10, 1, 1],
        "mean of classes": [0.558333, 6, 0.05, 12, 2 / 64, 6 / 64],
    }
    shown = capsys.readouterr().out
    for words in ("+0.1000 (+0.1000 to +0.1000)", "only one method", "too narrow"):
        assert words in shown and words in (tmp_path / "out/comparison.txt").read_text()
    assert r"=a\_\&\$\textbackslash{}b\{\% & \_old & 12 & 6 & 0.5500" in (tmp_path / "out/comparison.tex").read_text()
    assert (tmp_path / "out/comparison.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")


HEAD = "case,class,dice,hd95,volume_ml,reference_volume_ml\n"
WHOLE = "a,x,0.8,2,1,1\na,y,0.8,2,1,1\nb,x,0.6,4,1,1\nb,y,0,50,0,1\n"


def tables(tmp_path, *bodies):
    for name, body in zip("AB", bodies, strict=True):
        (tmp_path / f"{name}.csv").write_text(HEAD + body)
    return [tmp_path / "A.csv", tmp_path / "B.csv"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("body", "score", "words"),
    [
        ("a,x,0.8,2,1,1\na,y,0.8,2,1,1\n", "dice", "B lacks 1 of the 2 cases, such as b"),
        ("a,x,0.8,2,1,1\nb,x,0.6,4,1,1\n", "dice", "B lacks 1 of the 2 classes, such as y"),
        (WHOLE.replace("b,y,0,50,0,1\n", ""), "all", "B has no dice in 1 row, such as y in b"),
        (WHOLE.replace("0.6,4,1,1", ",,,"), "dice", "B has no dice in 1 row, such as x in b"),
        (WHOLE.replace("50", ""), "hd95", "B has no hd95 in 1 row, such as y in b"),
    ],
)
def test_no_method_is_averaged_over_fewer_cases(tmp_path, order, body, score, words):
    with pytest.raises(UserError, match=words):
        compared(tmp_path, *tables(tmp_path, WHOLE, body)[::order], scores=score)


def test_a_table_with_no_hd95_for_its_misses_gives_its_other_scores(tmp_path, capsys):
    runs = tables(tmp_path, WHOLE, WHOLE.replace("50", ""))
    compare(*map(str, runs), scores="all")
    shown = capsys.readouterr().out
    assert "Not compared: B has no hd95" in shown and "HD95, mm" not in shown and "0.7000" in shown
    assert [table.quality_scores(table.read_table(run)) for run in runs] == [["dice", "hd95"], ["dice"]]


@pytest.mark.parametrize(("score", "difference"), [("dice", -0.5), ("hd95", 25)])
def test_a_false_positive_counts_against_a_method_that_rightly_finds_nothing(tmp_path, score, difference):
    both = "a,x,0.8,2,1,1\nc,x,,,0,0\n"
    found = compared(tmp_path, *tables(tmp_path, both + "b,x,,,0,0", both + "b,x,0,50,1,0"), scores=score)["x", "B"]
    assert (float(found["difference"]), found["paired_cases"]) == (difference, "2")


@pytest.mark.parametrize("source", ["nothing", "names", "BraTS", "recorded", "old run", "column", "datalist"])
def test_where_patients_come_from(tmp_path, capsys, source):
    names = {"names": "patient{:03d}_frame{}", "BraTS": "BraTS-GLI-{:05d}-00{}"}.get(source, "p{}0{}")
    runs = [save(tmp_path / name / "cases.csv", {"organ": dice}, names) for name, dice in (("a", BASE), ("b", BETTER))]
    cases, flags = {names.format(at // 2, at % 2): at // 2 for at in range(12)}, {}
    if source == "recorded":
        write_json(tmp_path / "b/patients.json", [[f"p{at}00", f"p{at}01"] for at in range(6)])
    elif source == "old run":
        (tmp_path / "a/fold_0").mkdir()
        write_json(tmp_path / "a/fold_0/run.json", {"options": {"group_pattern": r"p\d"}})
    elif source == "column":
        runs[1].write_text("Case;Class;Dice;Patient\n" + "".join(f"{c};organ;0,9;{p}\n" for c, p in cases.items()))
    elif source == "datalist":
        entries = [{"image": f"{c}.nii", "label": f"labels/{c}.nii", "patient": str(p)} for c, p in cases.items()]
        write_json(tmp_path / "list.json", {"training": entries})
        flags = {"datalist": str(tmp_path / "list.json")}
    compare(*map(str, runs), **flags)
    shown = capsys.readouterr().out
    assert ("each counts as one" if source == "nothing" else "12 cases are of 6 patients") in shown
    assert ("<0.001" if source == "nothing" else "0.031") in shown


def test_a_training_run_is_compared_by_its_last_validation(reference_run, capsys):
    compare(str(reference_run), str(reference_run), names="one,same", scores="all")
    shown, rows = capsys.readouterr().out, json.loads((reference_run / "validation.json").read_text())["rows"]
    assert "after epoch 2" in shown and "+0.0000 (+0.0000 to +0.0000)" in shown and "volume, ml" in shown
    assert f"{np.mean([row['dice'] for row in rows if row['class'] == 'organ']):.4f} (" in shown


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("name,age\nx,3", {}, "no table of scores"),
        ("case,class,dice", {}, "has no rows"),
        ("case,class,dice\nx,organ,0.5", {}, "No case is common"),
        ("case,class,dice\np0_0,liver,0.5", {}, "No class is common"),
        ("case,class,dice\np0_0,organ,85", {}, "not in percent"),
        ("case,class,dice\np0_0,organ,0,5", {}, "Line 2"),
        ("case,class,dice\np0_0,organ,good", {}, "has the dice 'good'"),
        ("case,class,dice\np0_0,organ,0.5\np0_0,organ,0.6", {}, "2 rows for organ"),
        ("case,class,dice\np0_0,organ,0.5", {"scores": "hd95"}, "There is no hd95 in"),
        ("case,class,dice\np0_0,organ,0.5", {"names": "a"}, "2 different names"),
        ("case,class,dice\np0_0,organ,0.5", {"group_pattern": "sub"}, "does not match"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, text, flags, words):
    (tmp_path / "b.csv").write_text(text)
    with pytest.raises(UserError, match=words):
        compared(tmp_path, save(tmp_path / "a.csv", {"organ": BASE[:1]}), tmp_path / "b.csv", **flags)
    assert not (tmp_path / "out").exists()
