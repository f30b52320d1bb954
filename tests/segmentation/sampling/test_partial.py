"""Partial labels, from the dataset's record to the scores."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

import harness
import rankwise
from core.engine.test_hot_loop import assert_never_waits, counts
from harness import losses, mishap, records, train
from rankwise.errors import UserError
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.data import annotated
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.predict.zoo import without_undrawn
from rankwise.segmentation.report import scores
from rankwise.segmentation.report.table import read_table
from rankwise_tools.data import phantoms
from tools.running.test_folds import folds

LACKING = [f"case_{index:03d}" for index in (0, 1, 2, 3, 5, 7)]
REGIONS = {"labels": {"background": 0, "organ": [1, 2], "lesion": 2}, "regions_class_order": [1, 2]}


def edit(root, **changes):
    write_json(root / "dataset.json", read_json(root / "dataset.json") | changes)
    return root


@pytest.fixture(scope="module")
def partial(dataset, tmp_path_factory):
    """In the cases `LACKING`, only the lesion is drawn."""
    root = shutil.copytree(dataset, tmp_path_factory.mktemp("partial") / "data")
    for name in LACKING:
        label = np.asarray(nib.load(path := root / f"labelsTr/{name}.nii.gz").dataobj)
        phantoms.save(path, label * (label == 2), np.eye(4))
    return edit(root, annotated={name: ["lesion"] for name in LACKING})


@pytest.fixture
def copy(partial, tmp_path):
    return shutil.copytree(partial, tmp_path / "data")


def data_of(root, **options):
    return rankwise.Data(rankwise.read_options(**({"dataset_dir": str(root)} if root else {}), **options))


def undrawn(root, **options):
    data = data_of(root, **options)
    return data.undrawn(data.checked.labels)


def test_the_record_is_found_however_the_cases_are_listed(copy, tmp_path):
    expected, entries = {name: ["organ"] for name in LACKING}, read_json(copy / "dataset.json")["training"]
    assert undrawn(copy) == expected
    renamed = [{key: str(copy / path) for key, path in e.items()} for e in entries[3:]]
    write_json(tmp_path / "some.json", [e | {"name": f"case_{at:03d}"} for at, e in enumerate(renamed)])
    assert undrawn(None, datalist=str(tmp_path / "some.json")) == {f"case_00{at}": ["label_1"] for at in (0, 2, 4)}
    edit(copy, annotated={f" {name}.nii.gz": ["Lesion", "background"] for name in LACKING})
    assert undrawn(copy) == expected
    entries = [e | ({"annotated": ["lesion"]} if e["label"][-15:-7] in LACKING else {}) for e in entries]
    assert undrawn(edit(copy, annotated=None, training=entries)) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"case_000": ["lesoin"]}, "case_000: .* 'lesoin' as annotated, which is no class"),
        ({"case_00": ["lesion"]}, "'case_00' under annotated, which is no case"),
        ({"case_004": ["lesion"]}, "case_004: its label holds organ"),
        ({"case_000": "lesion"}, "At annotated.case_000"),
    ],
)
def test_a_faulty_record_is_an_error(copy, record, message):
    with pytest.raises(UserError, match=message):
        undrawn(edit(copy, annotated=record))


@pytest.mark.parametrize(
    ("names", "found", "expected"),
    [
        (["WT"], [0, 2], ["TC", "ET"]),
        (["necrosis", "enhancing"], [0, 1, 3], ["WT"]),
        (["necrosis"], [0, 1], ["TC", "WT", "ET"]),
        ([], [0], ["TC", "WT", "ET"]),
    ],
)
def test_a_region_is_drawn_if_it_or_all_its_parts_are(names, found, expected):
    drawn = annotated.Drawn(names, {"labels": {"necrosis": 1, "oedema": 2, "enhancing": 3}}, "the file")
    assert drawn.undrawn(Labels.of_brats("brats2023")) == expected
    assert not drawn.contradicted(Labels.of_brats("brats2023"), found)


def test_monais_metrics_see_an_undrawn_class_as_background():
    masks = torch.eye(3).view(3, 3, 1, 1)
    merged = without_undrawn(masks, torch.tensor([True, False, True]), Labels([0, 1, 2], {"a": [1], "b": [2]}))
    assert merged.flatten(1).tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]


class Witness:
    """Fails a step unless each sample says what its case lacks, and the loss gets that."""

    def attach(self, trainer):
        statistics, organ = trainer.gradient.objective.loss.statistics, 0 if trainer.plan.sigmoid else 1

        def checked(logits, target, annotated):
            assert annotated.sum(1).min() >= logits.shape[1] - 1
            for sample in trainer.state.batch:
                assert bool(sample["annotated"][organ]) == (sample["name"] not in LACKING)
            return statistics(logits, target, annotated)

        trainer.gradient.objective.loss.statistics = checked


WITNESS = {"+train#handlers": [{"_target_": "test_partial.Witness"}]}
BATCH_DICE = {"loss#enabled": True, "loss#loss#batch": True}


def test_a_run_scores_only_what_was_drawn_and_notices_a_changed_record(copy, tmp_path):
    metric = {"_target_": "MeanDice", "include_background": False}
    metric["output_transform"] = "$monai.handlers.from_engine(['pred', 'label'])"
    overlay = WITNESS | {"validate#additional_metrics": {"own": metric}, "train#key_metric": {"own": metric}}
    run = train(copy, tmp_path / "run", overlay=overlay, epochs=1).succeed().folder
    rows = read_json(run / "validation.json")["rows"]
    blank = {(row["case"], row["class"]) for row in rows if row["dice"] is None}
    assert blank == {(row["case"], "organ") for row in rows if row["case"] in LACKING} != set()
    by_case = [case["mean_dice"] for case in scores.by_case(rows).values()]
    assert records(run, "validation")[0]["own"] == pytest.approx(np.mean(by_case), abs=1e-5)
    assert read_json(run / "models/plan.json")["data"]["volumes_ml"]["organ"]["in_every_case"]
    edit(copy, annotated={name: ["lesion"] for name in LACKING[1:]})
    assert "case_000 lacked organ and now lacks no class" in train(copy, run, overlay=overlay).wait().error


def test_check_reports_partial_labels_and_a_loss_that_cannot_take_them(partial):
    overlay = harness.configs(overlay={"loss": {"_target_": "DiceFocalLoss", "softmax": True}})[-1]
    job = harness.command("check", partial, "--quick", "--overlay", overlay)
    assert job.codes == [1] and "the loss DiceFocalLoss of monai would count" in job.output
    assert "organ = 1, in 4 cases; not drawn in 6" in job.output


def test_score_leaves_undrawn_classes_out(dataset, partial, tmp_path):
    harness.command("score", dataset / "labelsTr", partial / "labelsTr", "--output", tmp_path / "cases.csv").succeed()
    for row in read_table(tmp_path / "cases.csv"):
        if row["case"] in LACKING and row["class"] == "organ":
            assert {value for key, value in row.items() if key not in ("case", "class")} == {None}
        else:
            assert row["dice"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("regions", [False, True])
def test_batch_dice_is_the_same_on_two_ranks_that_accumulate_or_split_the_patch(copy, tmp_path, regions):
    edit(copy, **(REGIONS if regions else {}))
    one = train(copy, tmp_path / "one", overlay=WITNESS | BATCH_DICE).succeed().folder
    flags = {"overlay": BATCH_DICE | mishap("SIGTERM", 3, tmp_path), "ranks": 2, "micro_batch_size": 1}
    for _ in range(2):
        two = train(copy, tmp_path / "two", **flags).succeed().folder
    assert len(losses(two)) == 10 and losses(two) == pytest.approx(losses(one), abs=1e-4)
    split = train(copy, tmp_path / "split", overlay=BATCH_DICE, ranks=2, ranks_per_patch=2).succeed().folder
    assert losses(split) == pytest.approx(losses(one), abs=1e-4)
    weights = (torch.load(run / "models/model_final.pt", weights_only=True) for run in (split, one))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_organ_that_most_cases_lack_is_learned(copy, tmp_path):
    def dice(name):
        flags = {"quick": True, "epochs": 1, "steps_per_epoch": 150, "learning_rate": 0.01, "global_batch_size": 2}
        return records(train(copy, tmp_path / name, **flags).succeed().folder, "validation")[0]["dice"]["organ"]

    write_json(copy / "splits_final.json", [{"train": [*LACKING, "case_004"], "val": ["case_006", "case_008"]}])
    known = dice("known")
    edit(copy, annotated=None)
    assert known > 0.7 and known > dice("unknown") + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["dynunet_ddp", "swin_unetr_btcv", "swin_unetr_brats"])
def test_partial_labels_and_an_average_of_the_weights_add_no_wait(partial, tmp_path, bundle):
    if "brats" in bundle:
        partial = phantoms.write_brats(tmp_path / "brats", 5, "decathlon", shape=(60, 70, 40))
        edit(partial, annotated={f"BRATS_00{index}": ["WT"] for index in range(3)})
    found = counts(partial, tmp_path, bundle, patch_size="64,32,32" if "swin" in bundle else "auto", ema_decay=0.9)
    assert_never_waits(found["steps"])


@pytest.mark.slow
def test_folds_leave_undrawn_classes_out(partial, tmp_path):
    recipe = {**harness.TINY, "epochs": 1, "overlay": harness.configs(overlay=harness.TINY_NETWORK)[-1]}
    folds(dataset_dir=partial, output_dir=tmp_path, folds="0,1", lesions=True, **recipe).succeed()
    for path in tmp_path.glob("cases*.csv"):
        rows = read_table(path)
        blank = {row["case"] for row in rows if row["dice"] is None}
        assert blank == {row["case"] for row in rows} & {*LACKING} != set()
        assert all((row["dice"] is None) == (row["lesion_f1"] is None) == (row["volume_ml"] is None) for row in rows)
    assert json.loads((tmp_path / "summary.json").read_text())["cases"] == 4
