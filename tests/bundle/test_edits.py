"""A MONAI user's edits to training take effect, and a checkpoint outlives a change of the config's shape."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from monai.losses import DiceCELoss as StockDiceCELoss
from monai.transforms import Transform

import harness
from harness import assert_same_run, losses, mishap, records, status, train
from rankwise import DiceCELoss, GlobalBatchLoss
from rankwise.bundle.settings import differences
from rankwise.segmentation.training.supervision import DeepSupervision

FROM_ENGINE = "$monai.handlers.from_engine(['pred', 'label'])"
RECIPE = json.loads((harness.ROOT / "bundles/dynunet_ddp/configs/train.json").read_text())


class SumOfLosses:
    """A user's handler with state, which it resets at the start as many do."""

    def attach(self, trainer):
        trainer.add_event_handler(Events.STARTED, lambda: vars(self).update(total=0.0, epochs=0))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: vars(self).update(epochs=self.epochs + 1))
        path = trainer.job.output_dir / "sum.json"
        trainer.add_event_handler(Events.COMPLETED, lambda: path.write_text(json.dumps(self.state_dict())))

    def _add(self, trainer):
        self.total += trainer.state.output[0]["loss"]

    def state_dict(self):
        return {"total": self.total, "epochs": self.epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


class Unsafe(SumOfLosses):
    def state_dict(self):
        return {"self": self}


@pytest.mark.parametrize(("kind", "step"), [("SIGTERM", 3), ("SIGKILL", 8)])
def test_a_handlers_state_is_resumed_wherever_it_stands(dataset, reference_run, tmp_path, kind, step):
    own, run = {"_target_": "test_edits.SumOfLosses"}, tmp_path / "run"
    train(dataset, run, overlay={"+train#handlers": [*mishap(kind, step, tmp_path)["+train#handlers"], own]}).wait()
    train(dataset, run, overlay={"train#handlers": [own, *RECIPE["train"]["handlers"]]}).succeed()
    assert json.loads((run / "sum.json").read_text()) == {"total": sum(losses(reference_run)), "epochs": 2}


def test_a_state_that_could_not_be_loaded_is_refused_at_once(dataset, tmp_path):
    job = train(dataset, tmp_path, overlay={"+train#handlers": [{"_target_": "test_edits.Unsafe"}]}).wait()
    assert "Unsafe 1#self holds a Unsafe, which could not be loaded safely" in job.error and not losses(tmp_path)


def test_a_run_continues_under_a_config_of_another_shape(dataset, reference_run, tmp_path):
    run = tmp_path / "run"
    train(dataset, run, overlay=mishap("SIGTERM", 3, tmp_path)).wait()
    reshaped = {
        "my_momentum": 0.99,
        "my_optimizer": RECIPE["optimizer"] | {"maximize": False, "momentum": "@my_momentum"},
        "optimizer": "@my_optimizer",
        "lr_scheduler#last_epoch": -1,
        "extra_transforms": RECIPE["patch_transforms"],
        "patch_transforms": [],
        "+device_transforms": [{"_target_": "RandFlipd", "keys": "image", "_disabled_": True}],
    }
    changed = reshaped | {"train#dataloader#patches_per_case": 2}
    assert "patches_per_case was 1 and is now 2" in train(dataset, run, overlay=changed).wait().error
    train(dataset, run, overlay=reshaped).succeed()
    assert_same_run(run, reference_run)


def test_what_counts_as_a_difference():
    flip = {"_target_": "RandFlipd", "keys": "image"}

    def named(before, now):
        return list(differences({"device_transforms": before}, {"device_transforms": now}))

    assert named([flip], [{"_target_": "Compose", "transforms": [flip | {"prob": 0.1}]}]) == []
    assert named([flip], [flip | {"prob": 0.2}]) == ["device_transforms#0#prob was 0.1 and is now 0.2"]
    assert named([flip], [flip | {"_target_": "RandAxisFlipd"}]) and named([flip], [flip, flip])
    assert named([{"func": {"_lambda_": "lambda x: -x"}}], [{"func": {"_lambda_": "lambda x: x"}}])
    assert named(["<RandFlipd>"], ["<RandZoomd>"]) and not named([{"func": "<function>"}], [{"func": {"_lambda_": ""}}])


def test_stock_handlers_drop_in_and_early_stopping_survives_a_resume(dataset, tmp_path):
    early = {"_target_": "EarlyStopHandler", "patience": 2, "trainer": "@train#trainer"}
    stats = {"_target_": "StatsHandler", "tag_name": "own_loss"}
    stats["output_transform"] = "$monai.handlers.from_engine(['loss'], first=True)"
    overlay = {
        "+validate#handlers": [early | {"score_function": "$lambda engine: -engine.state.epoch"}],
        "+train#handlers": [stats, *mishap("SIGTERM", 5, tmp_path)["+train#handlers"]],
    }
    run, flags = tmp_path / "run", {"ranks": 2, "epochs": 9, "steps_per_epoch": 2}
    output = train(dataset, run, overlay=overlay, **flags).succeed().output
    assert (status(run)["state"], status(run)["step"]) == ("stopped", 5)
    assert output.count(f"own_loss: {losses(run)[0]:.4f}") == output.count("input summary") == 1
    train(dataset, run, overlay=overlay, **flags).succeed()
    assert (status(run)["state"], status(run)["step"]) == ("finished", 6)


class NoteSamples(Transform):
    def __call__(self, item):
        torch.save(dict(item), f"{self.folder}/{len(list(self.folder.glob('*.pt')))}.pt")
        return item

    def __init__(self, folder):
        self.folder = Path(folder)


def test_training_is_post_processed_and_scored_as_in_a_zoo_bundle_on_any_number_of_ranks(dataset, tmp_path):
    metric = {"train#key_metric": {"train_iou": {"_target_": "MeanIoU", "output_transform": FROM_ENGINE}}}
    steps = [
        {"_target_": "test_edits.NoteSamples", "folder": str(tmp_path)},
        {"_target_": "AsDiscreted", "keys": ["pred", "label"], "argmax": [True, False], "to_onehot": 3},
    ]
    own = metric | {"train#postprocessing": {"_target_": "Compose", "transforms": steps}}
    flags = {"epochs": 1, "steps_per_epoch": 2, "global_batch_size": 2, "fold": "all"}
    train(dataset, tmp_path / "one", overlay=own, **flags).succeed()
    train(dataset, tmp_path / "three", overlay=metric, ranks=3, **flags).succeed()
    scores = []
    for item in (torch.load(path, weights_only=True) for path in tmp_path.glob("*.pt")):
        masks = [(item["pred"].argmax(0) == value, item["label"][0] == value) for value in range(3)]
        scores.append(torch.stack([(p & t).sum() / (p | t).sum() for p, t in masks if t.any()]).mean())
    assert len(scores) == 4
    for run in ("one", "three"):
        assert records(tmp_path / run, "epoch")[0]["train_iou"] == pytest.approx(float(sum(scores) / 4), abs=1e-3)


def test_train_preprocessing_changes_training_alone(dataset, reference_run, tmp_path):
    invert = {"_target_": "RandScaleIntensityd", "keys": "image", "factors": [-2, -2], "prob": 1}
    overlay = {"train#preprocessing": {"_target_": "Compose", "transforms": ["@preprocessing", invert]}}
    train(dataset, tmp_path / "zoo", overlay=overlay, epochs=1).succeed()
    assert abs(losses(tmp_path / "zoo")[0] - losses(reference_run)[0]) > 1e-3
    plans = [json.loads((run / "models/plan.json").read_text()) for run in (tmp_path / "zoo", reference_run)]
    assert plans[0]["chain"] == plans[1]["chain"]


def test_the_key_metric_picks_the_model_and_must_stay_the_same(dataset, reference_run, tmp_path):
    iou = {"val_iou": {"_target_": "MeanIoU", "output_transform": FROM_ENGINE}}
    runs = {"higher": "$lambda a, b: a > b", "lower": "$lambda a, b: a < b"}
    for name, prefers in runs.items():
        overlay = {"validate#key_metric": iou, "validate#evaluator#metric_cmp_fn": prefers}
        train(dataset, tmp_path / name, overlay=overlay).succeed()
        first, last = (record["val_iou"] for record in records(tmp_path / name, "validation"))
        best, final = ((tmp_path / name / "models" / file) for file in ("model.pt", "model_final.pt"))
        is_last = all(map(torch.equal, *(torch.load(path, weights_only=True).values() for path in (best, final))))
        assert first != last and is_last == ((last > first) == (name == "higher"))
    other = shutil.copytree(reference_run, tmp_path / "other")
    assert "key_metric was null" in train(dataset, other, overlay={"validate#key_metric": iou}, epochs=3).wait().error


class AddWeights(Transform):
    def __call__(self, sample):
        return {**sample, "weight": torch.full_like(torch.as_tensor(sample["image"]), 0.25)}


class WeightedLoss(torch.nn.Module):
    def forward(self, logits, label, weight=None):
        error = torch.nn.functional.cross_entropy(logits, label[:, 0].long(), reduction="none")
        return (error if weight is None else error * weight[:, 0]).mean()


def test_a_weight_map_reaches_the_loss(dataset, tmp_path):
    plain = {"loss": {"_target_": "test_edits.WeightedLoss"}}
    weighted = plain | {"extra_transforms": [{"_target_": "test_edits.AddWeights"}]}
    flags = {"epochs": 1, "steps_per_epoch": 1, "fold": "all", "patch_size": "32,32,32"}
    train(dataset, tmp_path / "plain", overlay=plain, **flags).succeed()
    train(dataset, tmp_path / "weighted", overlay=weighted, **flags).succeed()
    assert losses(tmp_path / "weighted")[0] == pytest.approx(losses(tmp_path / "plain")[0] / 4, rel=1e-5)


@pytest.mark.parametrize("spans_batch", [False, True])
def test_a_weight_map_follows_deep_supervision(spans_batch):
    torch.manual_seed(0)
    heads, label = [torch.randn(2, 3, n, n, n) for n in (4, 2)], torch.randint(3, (2, 1, 4, 4, 4))
    weight, loss = torch.rand(2, 1, 4, 4, 4), WeightedLoss()
    objective = DeepSupervision(GlobalBatchLoss(loss, spans_batch))
    small = (..., *[slice(1, None, 2)] * 3)
    expected = (loss(heads[0], label, weight) + loss(heads[1], label[small], weight[small]) / 2) / 1.5
    torch.testing.assert_close(objective.reduce(objective.statistics(heads, label, weight=weight)), expected)


def test_soft_labels_are_used_whole_or_refused():
    torch.manual_seed(0)
    logits, shares = torch.randn(2, 3, 4, 4, 4), torch.randn(2, 3, 4, 4, 4).softmax(1)
    expected = StockDiceCELoss(include_background=False, softmax=True)(logits, shares)
    torch.testing.assert_close(DiceCELoss()(logits, shares), expected)
    with pytest.raises(RuntimeError, match="Soft labels need a channel for each class"):
        DiceCELoss()(logits, shares[:, :1])
