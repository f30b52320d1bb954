"""What a packed model's card says of its data, its training and its scores."""

import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import harness
from rankwise import UserError
from rankwise.segmentation.training.evaluator import EvaluationEvents
from rankwise_tools.sharing import recipe
from rankwise_tools.sharing.data_terms import Terms, find_terms
from rankwise_tools.sharing.pack import pack
from rankwise_tools.sharing.trained import find_models

TERMS = "Free for non-commercial research.\n\nCite: A. Author, *Phantoms* <2020>"


def packed(run, folder, **flags):
    pack(str(run), str(folder / "model.zip"), **flags)
    with zipfile.ZipFile(folder / "model.zip") as archive:
        names = (name for name in archive.namelist() if name.startswith(("model/docs", "model/configs")))
        return {name.rpartition("/")[2]: archive.read(name).decode() for name in names}


@pytest.mark.parametrize(
    ("files", "given", "expected"),
    [
        ({}, {}, Terms()),
        ({"dataset.json": {"licence": "Whoever converted this dataset was lazy", "reference": None}}, {}, Terms()),
        ({"dataset.json": {"Name": "A", "license": "B", "reference": [" C", "D"]}}, {}, Terms("A", "B", "C; D")),
        ({"dataset.json": {"name": "A", "licence": "B"}}, {"licence": "CC BY 4.0"}, Terms("A", "CC BY 4.0")),
        ({"LICENSE_TERMS.md": "Ours.\r\n", "CITATION.bib": "@a{b}"}, {}, Terms("Hearts", "", "@a{b}", "Ours.")),
        ({"licence.txt": "Theirs.", "mine.txt": "Mine."}, {"licence": "mine.txt"}, Terms("Hearts", text="Mine.")),
    ],
)
def test_the_datas_terms_are_found(files, given, expected, tmp_path, monkeypatch):
    (folder := tmp_path / "Hearts").mkdir()
    monkeypatch.chdir(folder)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-16")
    assert find_terms({"dataset_dir": str(folder)}, tmp_path, given) == expected
    assert find_terms({"dataset_dir": str(tmp_path / "gone")}, tmp_path, {**given, "dataset_dir": "."}) == expected


def test_a_flag_that_names_no_file_is_refused(tmp_path):
    for given, message in (({"licence": "terms.txt"}, "does not exist"), ({"dataset_dir": "gone"}, "is no folder")):
        with pytest.raises(UserError, match=message):
            find_terms({}, tmp_path, given)


def test_what_is_not_stated_is_said_twice(reference_run, tmp_path, capsys):
    files, warnings = packed(reference_run, tmp_path), capsys.readouterr().err
    assert all(word in warnings for word in ("--data_licence", "--data_citation", "--data_name", "--authors"))
    assert "The licence of the training data is not stated" in files["README.md"] and "data_license.txt" not in files
    assert "rankwise contributors" not in files["README.md"] + json.loads(files["metadata.json"])["authors"]
    assert "| Post-processing | none |" in files["README.md"]
    assert "2 of the full recipe's 1000 epochs" in files["README.md"] and "quick" not in files["README.md"]


def test_the_card_has_the_terms_the_training_cases_and_the_spread_of_the_last_epoch(dataset, tmp_path, capsys):
    data = shutil.copytree(dataset, tmp_path / "Hearts")
    (data / "LICENSE").write_text(TERMS)
    first_is_best = {"validate#key_metric": {"falling": {"_target_": "test_card.Falling"}}}
    flags = {**harness.TINY, "steps_per_epoch": 2, "patch_size": "16,16,16", "largest_component": "foreground,lesion"}
    run = harness.start("train", data, tmp_path / "run", quick=True, overlay=first_is_best, **flags).succeed().folder
    (tmp_path / "plain.json").write_text('{"validate#key_metric": null}')
    files = packed(run, tmp_path, authors="Our | lab", overlay=str(tmp_path / "plain.json"))
    card = files["README.md"]
    assert files["data_license.txt"] == TERMS + "\n" and r"> Cite: A. Author, \*Phantoms\* \<2020\>" in card
    assert "terms mention non-commercial use" in card and "trained with the quick recipe" in card
    assert "--data_" not in capsys.readouterr().err
    for row in (r"Authors | Our \| lab", "Training data | Hearts", "Cases trained on | 8"):
        assert f"| {row} |" in card
    assert "largest component of all classes together, then of lesion" in card
    best, last = (json.loads((run / name).read_text()) for name in ("validation_best.json", "validation.json"))
    dice = [row["dice"] for row in last["rows"] if row["class"] == "organ"]
    assert (best["epoch"], last["epoch"]) == (1, 2) and best["rows"] != last["rows"]
    assert f"| organ | 1 | {np.mean(dice):.4f} | 2 | {np.std(dice, ddof=1):.3f} | {np.median(dice):.3f} (" in card
    assert f"| {min(dice):.3f} to {max(dice):.3f} |" in card

    with zipfile.ZipFile(next(tmp_path.glob("*.zip"))) as archive:
        (weights,) = (archive.read(name) for name in archive.namelist() if name.endswith(".pt"))
    assert weights == (run / "models/model_final.pt").read_bytes() != (run / "models/model.pt").read_bytes()
    assert json.loads(files["metadata.json"])["eval_metrics"]["dice_organ"] == round(np.mean(dice), 4)

    (data / "LICENSE").write_text("All but case_003 are free.")
    with pytest.raises(UserError, match="licence would reveal 'case_003'"):
        packed(run, tmp_path, overlay=str(tmp_path / "plain.json"))
    (data / "LICENSE").unlink()
    with open(run / "metrics.jsonl", "a") as file:  # as if it had been extended, and stopped
        print(json.dumps(harness.records(run)[-1] | {"step": 5}), file=file)
    assert "has no validation score" in packed(run, tmp_path, overlay=str(tmp_path / "plain.json"))["README.md"]


class Falling:
    """A metric that is lower in each epoch."""

    def attach(self, evaluator, name):
        evaluator.add_event_handler(
            EvaluationEvents.CASES_DONE, lambda: evaluator.state.metrics.update({name: -evaluator.state.epoch})
        )


def test_cases_are_counted_by_fold(reference_run):
    (model,), (other,) = find_models(str(reference_run)), find_models(str(reference_run))
    assert recipe.cases_trained_on([model, other]) == "8 by each of the 2 folds"
    other.plan = replace(other.plan, data={**other.plan.data, "fold": "all"})
    assert recipe.cases_trained_on([other]) == "10"
    model.folder = reference_run / "models"
    assert recipe.cases_trained_on([model]) == "not recorded; at most 10"


@pytest.mark.real_data
def test_the_terms_of_public_data(real_data, tmp_path):
    hearts, brains = (find_terms({"dataset_dir": real_data / n}, tmp_path, {}) for n in ("ACDC", "Task04_Hippocampus"))
    assert hearts.name == "ACDC" and hearts.are_non_commercial and "Bernard" in hearts.text
    assert brains == Terms("Hippocampus", "CC-BY-SA 4.0", "Vanderbilt University Medical Center")
    assert not brains.are_non_commercial
