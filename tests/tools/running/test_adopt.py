"""`rankwise adopt`, on a small bundle in the zoo's style."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from ignite.engine import Events

import adopting
import harness
from harness import losses, mishap, records, status
from rankwise import UserError
from rankwise_tools.running.adopt import adopt
from rankwise_tools.running.launch import launch

KEYS = ["image", "label"]
PAIR = "$monai.handlers.from_engine(['pred', 'label'])"
LOSS = "$monai.handlers.from_engine(['loss'], first=True)"
ONE_HOT = {"_target_": "AsDiscreted", "keys": ["pred", "label"], "argmax": [True, False], "to_onehot": 2}
CONFIG = {
    "imports": ["$import glob", "$import ignite"],
    "bundle_root": ".",
    "ckpt_dir": "$@bundle_root + '/models'",
    "output_dir": "$@bundle_root + '/eval'",
    "dataset_dir": "$@bundle_root + '/data'",
    "cases": "$[{'image': f, 'label': f.replace('image_', 'label_')} for f in @images]",
    "images": "$sorted(glob.glob(@dataset_dir + '/image_*'))",
    "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
    "epochs": 3,
    "network_def": {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 2, "norm": "batch"}
    | {"channels": [4, 8], "strides": [2]},
    "network": "$@network_def.to(@device)",
    "loss": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True, "batch": True},
    **adopting.SGD,
    "lr_scheduler": {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1},
    "fixed": [
        {"_target_": "LoadImaged", "keys": KEYS},
        {"_target_": "EnsureChannelFirstd", "keys": KEYS, "channel_dim": "no_channel"},
    ],
    "train": {
        "random": [
            {
                "_target_": "RandCropByPosNegLabeld",
                "keys": KEYS,
                "label_key": "label",
                "spatial_size": 8,
                "num_samples": 2,
            }
        ],
        "dataset": {"_target_": "CacheDataset", "data": "$@cases[3:]", "transform": "$@fixed + @train#random"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 2, "shuffle": True},
        "handlers": [
            {"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"},
            {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 1, "exec_at_start": True},
            {"_target_": "StatsHandler", "tag_name": "train_loss", "output_transform": LOSS},
            {"_target_": "TensorBoardStatsHandler", "log_dir": "@output_dir", "output_transform": LOSS},
        ],
        "trainer": {"_target_": "SupervisedTrainer", "device": "@device", "max_epochs": "@epochs", "amp": True}
        | {"train_data_loader": "@train#dataloader", "network": "@network", "loss_function": "@###loss"}
        | {"optimizer": "@optimizer", "train_handlers": "@##handlers", "postprocessing": ONE_HOT}
        | {"key_train_metric": {"accuracy": {"_target_": "ignite.metrics.Accuracy", "output_transform": PAIR}}},
    },
    "validate": {
        "dataset": {"_target_": "Dataset", "data": "$@cases[:3]", "transform": "@fixed"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@validate#dataset"},
        "handlers": [
            {"_target_": "CheckpointSaver", "save_dir": "@ckpt_dir", "save_dict": {"model": "@network"}}
            | {"save_key_metric": True, "key_metric_filename": "model.pt", "key_metric_negative_sign": True}
        ],
        "evaluator": {"_target_": "SupervisedEvaluator", "device": "@device", "network": "@network"}
        | {"val_data_loader": "@validate#dataloader", "val_handlers": "@validate#handlers"}
        | {"postprocessing": ONE_HOT}
        | {"key_val_metric": {"mean_dice": {"_target_": "MeanDice", "output_transform": PAIR}}},
    },
    "training": ["$@train#trainer.run()"],
}


def write(folder, **changes):
    adopting.write_bundle(folder, CONFIG | changes)
    (folder / "data").mkdir()
    for index, image in enumerate(np.random.RandomState(0).rand(8, 12, 12, 12).astype(np.float32)):
        np.save(folder / f"data/image_{index}.npy", image)
        np.save(folder / f"data/label_{index}.npy", (image > 0.7).astype(np.float32))
    return folder


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    adopt(str(folder := write(tmp_path_factory.mktemp("bundle"))))
    return folder


@pytest.fixture(scope="module")
def reference(bundle, tmp_path_factory):
    return adopting.start(bundle, tmp_path_factory.mktemp("reference")).succeed().folder


def test_it_writes_one_short_file_and_keeps_an_edited_one(tmp_path, capsys):
    before = harness.files_in(write(tmp_path))
    adopt(str(tmp_path))
    adopt(str(tmp_path))
    assert set(harness.files_in(tmp_path)) - set(before) == {"configs/rankwise.json"}
    path = tmp_path / "configs/rankwise.json"
    assert len(path.read_text().splitlines()) < 40
    assert "train#trainer: SupervisedTrainer becomes rankwise.Trainer" in capsys.readouterr().out
    path.write_text("{}")
    with pytest.raises(UserError, match="Move it away"):
        adopt(str(tmp_path))
    assert path.read_text() == "{}"


def test_yaml_gives_the_same_overlay(bundle, tmp_path):
    (write(tmp_path) / "configs/train.json").unlink()
    (tmp_path / "configs/train.yaml").write_text(yaml.safe_dump(CONFIG, sort_keys=False))
    adopt(str(tmp_path))
    assert (tmp_path / "configs/rankwise.json").read_text() == (bundle / "configs/rankwise.json").read_text()


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"train#trainer#_target_": "GanTrainer"}, "train#trainer (GanTrainer) has a loop of its own"),
        ({"train#trainer#_target_": "scripts.SupervisedTrainer"}, "(scripts.SupervisedTrainer) has a loop"),
        ({"validate#evaluator#_target_": "EnsembleEvaluator"}, "validate#evaluator (EnsembleEvaluator)"),
        ({"train#trainer#iteration_update": {"_target_": "Interaction"}}, "iteration_update (Interaction)"),
        ({"train#dataset#_target_": "SmartCacheDataset"}, "changes its cases"),
    ],
)
def test_what_cannot_be_served_is_named_and_gets_the_cache(tmp_path, capsys, changes, part):
    adopt(str(write(tmp_path, **changes)))
    assert part in capsys.readouterr().out
    overlay = json.loads((tmp_path / "configs/rankwise.json").read_text())
    assert {value for id, value in overlay.items() if id.endswith("_target_")} == {"rankwise.SharedCacheDataset"}


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(UserError, match="built on rankwise already"):
        adopt("dynunet_ddp")
    (write(tmp_path) / "configs/train.json").write_text("{")
    with pytest.raises(UserError, match=r"cannot read .*train\.json"):
        adopt(str(tmp_path))


def test_launch_says_what_several_ranks_need(tmp_path):
    with pytest.raises(UserError, match="rankwise adopt"):
        launch(str(write(tmp_path)), nproc=2)


def test_three_ranks_give_the_run_of_one_and_write_it_once(bundle, reference, tmp_path):
    # Fails unless the folder is there before a handler is built: the ranks would race to make it.
    is_made_ahead = {"+imports": ["$import os"], "validate#handlers#0#_requires_": "$os.listdir(@ckpt_dir)"}
    job = adopting.start(bundle, tmp_path, is_made_ahead, ranks=3, cache_dir=tmp_path / "cache").succeed()
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=1e-5) and len(losses(tmp_path)) == 9
    validations = records(tmp_path, "validation")
    assert [(record["step"], record["cases"]) for record in validations] == [(0, 3), (3, 3), (6, 3), (9, 3)]
    assert validations == [pytest.approx(record, abs=1e-3) for record in records(reference, "validation")]
    weights = [torch.load(run / "models/model.pt", weights_only=True) for run in (tmp_path, reference)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    assert len(list(tmp_path.glob("events.*"))) == 1 and job.output.count("train_loss") == 9
    assert sorted(re.findall(r"\((\d) preprocessed now", job.output)) == ["3", "5"]
    assert json.loads((tmp_path / "diagnosis.json").read_text())["summary"] in job.output


class StopInValidation:
    """Once, in the second epoch's validation, by when the scheduler has stepped."""

    def __init__(self, once):
        self.once = once

    def attach(self, evaluator):
        from parts import Mishap

        strike = Mishap("SIGTERM", 1, once=self.once).strike
        evaluator.add_event_handler(Events.ITERATION_STARTED, lambda: evaluator.state.epoch == 2 and strike(evaluator))


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM", "in a validation"])
def test_it_resumes_bit_for_bit(bundle, reference, tmp_path, how):
    overlay = {**mishap(how, 5, tmp_path), "checkpoint_interval_seconds": 600}
    if how == "in a validation":
        overlay = {"+validate#handlers": [{"_target_": "test_adopt.StopInValidation", "once": str(tmp_path / "once")}]}
    run = tmp_path / "run"
    assert adopting.start(bundle, run, overlay).wait().codes == [-9 if how == "SIGKILL" else 75]
    if how != "SIGKILL":
        assert (status(run)["state"], status(run)["step"]) == ("stopped", 5 if how == "SIGTERM" else 6)
    adopting.start(bundle, run, overlay).succeed()
    adopting.assert_same_run(run, reference)
    if how != "SIGTERM":  # then no epoch's steps were parted
        assert records(run, "epoch") == records(reference, "epoch") != []


def test_it_resumes_on_other_ranks_and_only_under_its_recipe(bundle, reference, tmp_path):
    late = {"+train#handlers": [{"_target_": "parts.RunOutOfTime", "step": 4}]}
    adopting.start(bundle, tmp_path, late, ranks=2, max_minutes=30, epochs=2).succeed()
    assert status(tmp_path) == {"state": "stopped", "step": 4, "reason": "max_minutes", "task": "train"}
    error = adopting.start(bundle, tmp_path, {"train#random#0#num_samples": 3, "lr_scheduler#gamma": 0.5}).wait().error
    assert "train#random#0#num_samples was 2 and is now 3" in error and "lr_scheduler#gamma was null" in error
    other = write(tmp_path / "other") / "data"
    adopting.start(bundle, tmp_path, {"train#dataloader#num_workers": 1}, dataset_dir=other).succeed()
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=1e-5)
    np.save(other / "image_5.npy", np.zeros((12, 12, 12), np.float32))
    assert "digest of the data" in adopting.start(bundle, tmp_path, dataset_dir=other, epochs=4).wait().error


@pytest.mark.slow
def test_launch_and_torchrun_train_it(bundle, reference, tmp_path):
    assert harness.command("launch", bundle, "--nproc", 2, "--output_dir", tmp_path / "launch").codes == [0]
    words = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2", "-m", "monai.bundle", "run"]
    words += ["--config_file", "['configs/train.json','configs/rankwise.json']", "--output_dir", tmp_path / "torchrun"]
    subprocess.run([sys.executable, *words], cwd=bundle, check=True, timeout=300)
    for name in ("launch", "torchrun"):
        assert losses(tmp_path / name) == pytest.approx(losses(reference), abs=1e-5)
