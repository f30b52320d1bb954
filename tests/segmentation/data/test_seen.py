"""No score is of a case that the weights were trained on, or of its patient."""

import json
import re
import shutil

import numpy as np
import pytest

import forms
import harness
from rankwise import Data, NnUNetRules, Planner, UserError
from rankwise.bundle.options import read_options
from rankwise.segmentation.data import seen
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.survey import measure
from rankwise.segmentation.report.table import read_table
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms
from rankwise_tools.data.check import check
from rankwise_tools.running.studies import Study
from released import runs

CASES = forms.organs(10)
NAMES = list(CASES)
OTHERS = [(image + 1, label, affine) for image, label, affine in CASES.values()]


def planner(root, task, **options):
    options = read_options(dataset_dir=root, cache_mode="off", **{"fold": 0 if task == "train" else "auto", **options})
    made = Planner(options, Data(options), NnUNetRules(options, "dynunet_ddp"), task)
    made.prepare()
    return made


def dataset_of(root, cases):
    forms.nnunet(root, cases, labels={"background": 0, "organ": 1, "lesion": 2})
    return root


@pytest.fixture
def model(reference_run, tmp_path):
    """Plans a run, and leaves what training would, with any weights. Returns those and the names of both sides."""

    def make(name, root, **options):
        made, models = planner(root, "train", **options), tmp_path / name / "models"
        models.mkdir(parents=True)
        made.plan().save(models / "plan.json")
        shutil.copy(reference_run / "models/model.pt", models)
        (models.parent / "split.json").write_text(json.dumps(made.data.checked.split))
        return models / "model.pt", *([item["name"] for item in p] for p in (made.data.training, made.data.validation))

    return make


def scored(root, checkpoint, **options):
    return [item["name"] for item in planner(root, "evaluate", checkpoint=checkpoint, **options).data.evaluation]


def test_a_case_is_known_by_its_voxels_and_not_by_its_name(model, tmp_path, caplog):
    own = dataset_of(tmp_path / "own", CASES)
    weights, _, validated = model("run", own)
    assert scored(own, weights) == validated
    assert scored(dataset_of(tmp_path / "other", dict(zip(NAMES, OTHERS, strict=True))), weights) == NAMES
    assert "Left out" not in caplog.text
    turned = {
        f"new_{name}": (forms.turned(image, affine, "SLP")[0].astype(np.float32), *forms.turned(label, affine, "SLP"))
        for name, (image, label, affine) in CASES.items()
    }
    renamed = dataset_of(tmp_path / "renamed", turned)
    assert scored(renamed, weights) == scored(renamed, weights, fold="all") == [f"new_{name}" for name in validated]
    assert "Left out 8 of 10 cases" in caplog.text
    assert scored(renamed, weights, score_seen=True) == list(turned)
    assert scored(own, weights, fold="all") == NAMES
    with pytest.raises(UserError, match=r"No case is left to score.*--score_seen true"):
        scored(own, weights, fold=1)


def test_weights_that_are_given_their_plan_have_seen_what_it_says(model, tmp_path):
    weights, _, validated = model("run", dataset_of(tmp_path / "own", CASES))
    renamed = dataset_of(tmp_path / "renamed", {f"{9 - at}_{name}": CASES[name] for at, name in enumerate(NAMES)})
    found = scored(renamed, shutil.copy(weights, tmp_path / "best.pt"), plan=weights.with_name("plan.json"))
    assert sorted(name[2:] for name in found) == validated


def test_only_the_plan_of_a_run_has_the_digests(dataset, reference_run, tmp_path):
    digest = min(seen.by(reference_run / "models/model.pt")).encode()
    holders = [path for path in reference_run.rglob("*.*") if path.is_file() and digest in path.read_bytes()]
    assert [path.name for path in holders if path.parent.name != "checkpoints"] == ["plan.json"]
    check(str(dataset), quick=True, output=str(tmp_path / "plan.json"))
    assert not seen.by(tmp_path / "model.pt")


def test_a_cross_validation_says_what_it_leaves_out(model, tmp_path, capsys):
    weights, _, validated = model("run", own := dataset_of(tmp_path / "own", CASES), fold=1)
    flags = {"dataset_dir": str(own), "pretrained": str(weights)}
    study = Study("", str(catalogue.find("dynunet_ddp")), False, None, flags)
    assert study.find_folds(tmp_path / "cv", check_data=True) == [1] and list(study.held_out[1]) == validated
    assert re.search(r"Left out 8 of 10 validation cases.*not run: 0, 2, 3, 4", capsys.readouterr().out)


def test_a_cross_validation_that_began_without_the_split_beside_its_data(model, tmp_path):
    validated = model("cv/fold_0", own := dataset_of(tmp_path / "own", CASES))[2]
    (own / "val.txt").write_text("\n".join(NAMES[:3]))
    study = Study("", str(catalogue.find("dynunet_ddp")), False, None, {"dataset_dir": str(own)})
    with pytest.raises(UserError, match=r"another split than that of val\.txt.*--split \S+fold_0/split\.json"):
        study.find_folds(tmp_path / "cv", check_data=True)
    study.overrides["split"] = str(tmp_path / "cv/fold_0/split.json")
    assert len(study.find_folds(tmp_path / "cv", check_data=True)) == 5 and list(study.held_out[0]) == validated


def test_an_ensemble_has_seen_what_any_member_has(model, tmp_path):
    own = dataset_of(tmp_path / "own", CASES)
    members = [model(f"fold_{fold}", own, fold=fold)[0] for fold in (0, 1)]
    with pytest.raises(UserError, match="No case is left"):
        scored(own, members)
    assert scored(
        dataset_of(tmp_path / "more", {name: CASES[name] for name in NAMES[:9]} | {"new": OTHERS[0]}), members
    ) == ["new"]


def test_along_a_chain_of_pretrained_weights(model, tmp_path):
    own = dataset_of(tmp_path / "own", CASES)
    first, trained, validated = model("first", own)
    with pytest.raises(UserError, match=r"No case is left.*--fold all"):
        model("refused", own, fold=1, pretrained=first)
    other = dataset_of(tmp_path / "other", {f"other_{n}": case for n, case in enumerate(OTHERS)})
    second = model("second", other, pretrained=first)[0]
    shutil.rmtree(first.parent)
    assert scored(own, second) == validated
    (own / "split.json").write_text(json.dumps([{"train": trained[1:], "val": [trained[0], *validated]}]))
    assert model("third", own, split=own / "split.json", pretrained=second)[2] == validated


def test_another_scan_of_a_patient_who_was_trained_on_is_left_out(model, tmp_path):
    weights, trained, _ = model("run", dataset_of(tmp_path / "own", CASES))
    visits = {"sub-1_ses-1": CASES[trained[0]], "sub-1_ses-2": OTHERS[0], "sub-2_ses-1": OTHERS[1]}
    assert scored(dataset_of(tmp_path / "later", visits), weights) == ["sub-2_ses-1"]


def test_copies_of_an_image_are_in_one_fold_and_a_split_that_parts_them_does_not_score_them(model, tmp_path):
    own = dataset_of(tmp_path / "own", CASES | {f"twin_{name}": CASES[name] for name in NAMES[:6]})
    for fold in planner(own, "train").data.checked.split:
        assert all((name in fold["val"]) == (f"twin_{name}" in fold["val"]) for name in NAMES[:6])
    given = {"train": [f"twin_{name}" for name in NAMES[:6]], "val": NAMES}
    (own / "splits_final.json").write_text(json.dumps([given]))
    weights, trained, validated = model("run", own)
    assert (trained, validated, scored(own, weights)) == (given["train"], NAMES[6:], NAMES[6:])


def test_channels_count_one_by_one_but_not_one_that_every_case_has(tmp_path):
    images = {name: case[0] for name, case in zip(("a", "b", "c", "atlas"), OTHERS, strict=False)}
    for name, image in {**images, "blank": images["a"] * 0}.items():
        phantoms.save(tmp_path / f"{name}.nii", image, np.eye(4))
    files = ["a", "b a", "a b c", "a c", "c atlas", "b atlas", "c blank", "blank"]
    records = {text: measure(Case(text, [str(tmp_path / f"{n}.nii") for n in text.split()])) for text in files}
    assert seen.among([records["b a"].identity], records) == {"a", "b a", "a b c"}
    assert seen.among([records["b atlas"].identity], records) == {"b atlas"}
    assert seen.among([records["blank"].identity], records) == set()


def test_an_imported_model_on_the_dataset_of_its_name(model, tmp_path):
    own = dataset_of(tmp_path / "Dataset007_Own", CASES)
    weights, _, validated = model("run", own, fold=2)
    (weights.parents[1] / "split.json").unlink()
    plan = json.loads(weights.with_name("plan.json").read_text())
    plan |= {"format_version": 3, "imported": {"dataset": own.name, "fold": 2}, "data": {}}
    weights.with_name("plan.json").write_text(json.dumps(plan))
    assert scored(own, weights) == validated
    assert scored(dataset_of(tmp_path / "other", dict(zip(NAMES, OTHERS, strict=True))), weights) == NAMES


@pytest.mark.parametrize("name", ["finished", "finished_4877515"])
def test_a_released_run_knows_its_cases_from_its_checkpoints_or_else_by_name(name, tmp_path):
    run, data = runs.unpack(name, tmp_path), runs.unpack("data", tmp_path) / "mr"
    records = planner(data, "train").data.checked.records
    trained = {*json.loads((run / "split.json").read_text())[0]["train"]}
    renamed = {f"new {name}": record for name, record in records.items()}
    if (run / "checkpoints").is_dir():
        assert seen.among(seen.by(run / "models/model.pt"), renamed) == {f"new {name}" for name in trained}
        shutil.rmtree(run / "checkpoints")
    assert seen.among(seen.by(run / "models/model.pt"), records) == trained


def test_two_ranks_evaluate_only_the_unseen(dataset, reference_run, tmp_path):
    shutil.copytree(reference_run / "models", tmp_path / "moved")
    job = harness.start("evaluate", dataset, tmp_path / "out", checkpoint=tmp_path / "moved/model.pt", ranks=2)
    assert job.succeed().output.count("Left out 8 of 10 cases") == 1
    validated = json.loads((reference_run / "split.json").read_text())[0]["val"]
    assert sorted({row["case"] for row in read_table(job.folder / "cases.csv")}) == validated
