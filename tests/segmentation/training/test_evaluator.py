"""MONAI's metrics and handlers in validation, evaluation and inference."""

import csv
import json
import math
import threading
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.handlers import MeanIoUHandler, from_engine
from monai.transforms import Transform
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
from rankwise import CaseLoader, MaskEvaluator, Plan, Predictor, Preprocessing, Scorer, SharedCacheDataset, UserError
from rankwise.core.ranks import resources
from rankwise.segmentation.report import scores
from rankwise.segmentation.training.case_list import CaseList
from rankwise.segmentation.training.evaluator import EvaluationEvents, direction
from rankwise_tools.sharing import model_card
from rankwise_tools.sharing.trained import find_models

PAIR = {"output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
IOU = {"_target_": "MeanIoUHandler", "include_background": False, **PAIR}


def values(path):
    return np.asarray(nib.load(path).dataobj)


def iou_by_case(run, dataset, weights="model.pt"):
    predictor, found = Predictor.load(run / "models" / weights, precision="fp32"), {}
    for name in json.loads((run / "split.json").read_text())[0]["val"]:
        mask = np.asarray(predictor.predict(dataset / f"imagesTr/{name}.nii.gz").dataobj)
        truth = values(dataset / f"labelsTr/{name}.nii.gz")
        found[name] = [((mask == c) & (truth == c)).sum() / ((mask == c) | (truth == c)).sum() for c in (1, 2)]
    return found


def test_metrics_and_stock_handlers_cover_all_ranks_and_the_key_metric_picks_the_model(dataset, tmp_path):
    """Three ranks share two cases. Preferring a low IoU makes the key metric disagree with Dice."""
    saver = {"_target_": "CheckpointSaver", "save_dir": str(tmp_path / "stock"), "save_dict": {"model": "@network"}}
    details = {"metric_details": "val_iou", "batch_transform": "$lambda batch: [x['image'].meta for x in batch]"}
    overlay = {
        "validate#evaluator#key_val_metric": {"val_iou": IOU},
        "validate#evaluator#metric_cmp_fn": "$lambda new, best: new < best",
        "validate#evaluator#additional_metrics": {
            "val_mean_dice": {"_target_": "MeanDice", **PAIR},
            "by_class": {"_target_": "MeanIoU", "include_background": False, "reduction": "mean_batch"},
            "val_accuracy": {"_target_": "ignite.metrics.Accuracy", **PAIR},
        },
        "+validate#handlers": [
            {"_target_": "StatsHandler"},
            {"_target_": "TensorBoardStatsHandler", "log_dir": str(tmp_path / "board"), "iteration_log": False},
            {"_target_": "MetricsSaver", "save_dir": str(tmp_path / "stock"), **details},
            {**saver, "save_key_metric": True, "key_metric_negative_sign": True, "key_metric_filename": "best.pt"},
        ],
    }
    job = harness.train(dataset, tmp_path / "run", overlay=overlay, ranks=3).succeed()
    run, records = job.folder, harness.records(job.folder, "validation")
    expected, last = iou_by_case(run, dataset, "model_final.pt"), records[-1]
    assert last["by_class"] == pytest.approx(np.mean(list(expected.values()), axis=0), abs=1e-3)
    assert last["val_iou"] == -last["score"] == pytest.approx(np.mean(last["by_class"]))
    assert last["val_mean_dice"] > last["mean_dice"] + 0.05  # the user's counts the background
    assert 0.5 < last["val_accuracy"] < 1 and (last["cases"], last["key_metric"]) == (2, "val_iou")

    best = min(records, key=lambda record: record["val_iou"])
    assert best != max(records, key=lambda record: record["mean_dice"])
    assert np.mean(list(iou_by_case(run, dataset).values())) == pytest.approx(best["val_iou"], abs=1e-3)
    assert model_card.measured(find_models(str(run), last=True))["epoch"] == last["epoch"]
    assert f"{best['val_iou']:.4f} in epoch {best['epoch']}" in (run / "report.html").read_text()
    assert f"val_iou {last['val_iou']:.4f} (key metric)" in job.output

    assert job.output.count("Epoch[2] Metrics") == 1
    torch.testing.assert_close(torch.load(tmp_path / "stock/best.pt"), torch.load(run / "models/model.pt"))
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("val_iou")
    assert [event.value for event in events] == pytest.approx([record["val_iou"] for record in records])
    with open(tmp_path / "stock/val_iou_raw.csv") as file:
        rows = {row["filename"]: [float(row["class0"]), float(row["class1"])] for row in csv.DictReader(file)}
    assert rows == {str(dataset / f"imagesTr/{n}.nii.gz"): pytest.approx(iou, abs=1e-3) for n, iou in expected.items()}


def test_evaluation_takes_additional_metrics_alone_and_monais_checkpoint_loader(dataset, reference_run, tmp_path):
    weights = torch.load(reference_run / "models/model.pt")
    torch.save({name: tensor * 0.7 for name, tensor in weights.items()}, reference_run / "models/scaled.pt")
    expected = np.mean(list(iou_by_case(reference_run, dataset, "scaled.pt").values()))
    path = (reference_run / "models/scaled.pt").replace(tmp_path / "scaled.pt")
    handlers = [
        {"_target_": "StatsHandler", "iteration_log": False},
        {"_target_": "CheckpointLoader", "load_path": str(path), "load_dict": {"model": "@network"}},
        {"_target_": "rankwise.CheckpointLoader"},
        {"_target_": "rankwise.Scorer", "table": True},
    ]
    overlay = {"validate#evaluator#additional_metrics": {"val_iou": IOU}, "validate#handlers": handlers}
    flags = {"checkpoint": reference_run / "models/model.pt", "precision": "fp32"}
    job = harness.start("evaluate", dataset, tmp_path / "out", overlay=overlay, **flags).succeed()
    (record,) = harness.records(job.folder, "validation")
    assert record["val_iou"] == pytest.approx(expected, abs=1e-4) and "key_metric" not in record
    assert expected != pytest.approx(np.mean(list(iou_by_case(reference_run, dataset).values())), abs=1e-3)
    assert f"val_mean_dice: {record['mean_dice']:.4f}" in job.output


def test_other_postprocessing_is_predicted_again(dataset, reference_run, tmp_path):
    def predict(**overlay):
        flags = {"checkpoint": reference_run / "models/model.pt", "overlay": overlay}
        job = harness.start("inference", dataset / "imagesTr/case_000.nii.gz", tmp_path, **flags).succeed()
        return job.output, values(tmp_path / "case_000.nii.gz")

    plain = predict()[1]
    edit = {"+postprocessing#transforms": [{"_target_": "LabelFilterd", "keys": "pred", "applied_labels": [2]}]}
    assert (plain == 1).any()
    np.testing.assert_array_equal(predict(**edit)[1], np.where(plain == 2, plain, 0))
    assert "Wrote 0 predictions" in predict(**edit, **{"+handlers": [{"_target_": "StatsHandler"}]})[0]


def evaluator_on(device, dataset, reference_run, *steps, **arguments):
    plan = Plan.beside(reference_run / "models/model.pt")
    job = SimpleNamespace(device=torch.device(device), cores=3, task="train", options=SimpleNamespace(cine=False))
    files = sorted(path.name for path in dataset.glob("imagesTr/*"))[:6]
    data = [{"image": [str(dataset / "imagesTr" / name)], "label": str(dataset / "labelsTr" / name)} for name in files]
    loader = CaseLoader(job, plan, SharedCacheDataset(data, [*Preprocessing.of(plan).steps, *steps], enabled=False))
    return MaskEvaluator(job, None, loader, torch.nn.Identity(), None, None, **arguments)


class Meeting(Transform):
    """Passes only when three threads are in it at once."""

    def __init__(self, work=lambda data: data):
        barrier = threading.Barrier(3, timeout=60)
        self.meet = lambda *arguments: (barrier.wait(), work(*arguments))[1]

    def __call__(self, *arguments):
        return self.meet(*arguments)


def test_beside_a_gpu_several_threads_read_and_score_with_the_same_result(dataset, reference_run, monkeypatch):
    def scored(device, *steps):
        evaluator = evaluator_on(device, dataset, reference_run, *steps, val_handlers=[Scorer()])
        evaluator.loader.prepare()
        evaluator.fire_event(Events.EPOCH_STARTED)
        names = []
        for case in evaluator.loader:
            names.append(case["name"])
            evaluator.state.output = CaseList({**case, "pred": np.roll(case["truth"], 1, 0)}, dict)
            evaluator.fire_event(Events.ITERATION_COMPLETED)
        evaluator.fire_event(EvaluationEvents.CASES_DONE)
        return names, evaluator.state.rows, evaluator.state.output["scores"]

    expected = scored("cpu")
    monkeypatch.setattr(scores, "score_case", Meeting(scores.score_case))
    assert scored("meta", Meeting()) == expected and len(expected[1]) == 12
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 1000)
    assert evaluator_on("meta", dataset, reference_run, val_handlers=[Scorer()]).loader.threads == 1


def test_a_key_metric_that_is_nan_is_the_worst(dataset, reference_run):
    metric = MeanIoUHandler(output_transform=from_engine(["pred", "label"]))
    evaluator = evaluator_on("cpu", dataset, reference_run, key_val_metric={"iou": metric})
    for evaluator.state.epoch, value in enumerate([math.nan, 0.0, math.nan], start=1):
        metric.compute, evaluator.state.summary = lambda value=value: value, {"cases": 1}
        evaluator.fire_event(Events.EPOCH_COMPLETED)
    assert (evaluator.state.metrics["score"], evaluator.state.best_metric_epoch) == (-math.inf, 2)
    assert evaluator.state.summary == {"cases": 1, "iou": None, "key_metric": "iou", "score": None}


def test_metrics_that_cannot_work_are_refused(dataset, reference_run):
    for key, message in [({"dice": MeanIoUHandler()}, "'dice' is taken"), (MeanIoUHandler(), "needs a name")]:
        with pytest.raises(UserError, match=message):
            evaluator_on("cpu", dataset, reference_run, key_val_metric=key)
    with pytest.raises(UserError, match="must always prefer"):
        direction(lambda new, best: new > best + 0.01)
    with pytest.raises(UserError, match="Nothing would score"):
        evaluator_on("cpu", dataset, reference_run)


def test_the_output_is_a_list_for_monai_and_answers_by_name():
    made = []
    output = CaseList({"name": "a", "pred": 1}, lambda case: made.append(1) or {"pred": case["pred"] + 1})
    assert ({**output}, output.get("x", 0), "name" in output, made) == ({"name": "a", "pred": 1}, 0, True, [])
    assert (from_engine("pred")(output), output[0], len(made)) == ([2], {"pred": 2}, 1)
    output["pred"] = 5
    assert list(output) == [{"pred": 6}]
