"""The files in examples/, on two real ranks."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import harness

EXAMPLES = harness.ROOT / "examples"
needs_lightning = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs the extra test-slow")


def zoo_section(cases, random):
    keys = ["image", "label"]
    steps = [{"_target_": "parts.Tally", "path": "$@output_dir + '/tally'"}]
    steps += [{"_target_": "LoadImaged", "keys": keys, "ensure_channel_first": True}]
    steps += [{"_target_": "RandSpatialCropd", "keys": keys, "roi_size": 8}] if random else []
    name = "train" if random else "validate"
    return {
        "preprocessing": {"_target_": "Compose", "transforms": steps},
        "dataset": {
            "_target_": "CacheDataset",
            "data": cases,
            "transform": f"@{name}#preprocessing",
            "cache_rate": 1.0,
        },
        "sampler": {"_target_": "DistributedSampler", "dataset": f"@{name}#dataset", "even_divisible": random},
        "dataloader": {"_target_": "DataLoader", "dataset": f"@{name}#dataset", "sampler": f"@{name}#sampler"},
    }


def zoo_bundle(cases):
    """MONAI's engines and handlers, under the zoo's ids, with its handler lists sliced by rank."""
    loss = "$monai.handlers.from_engine(['loss'], first=True)"
    own_folder = "$@output_dir + '/rank_' + str(dist.get_rank())"
    engine = {"device": "cpu", "network": "@network"}
    train = zoo_section(cases[:6], random=True) | {
        "handlers": [
            {"_target_": "StatsHandler", "output_transform": loss, "name": "stats"},
            {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 1},
        ],
        "trainer": {
            "_target_": "SupervisedTrainer",
            "max_epochs": 2,
            "train_data_loader": "@train#dataloader",
            "optimizer": "$torch.optim.SGD(@network.parameters(), 1e-4)",
            "loss_function": {"_target_": "DiceLoss", "to_onehot_y": True, "softmax": True},
            "train_handlers": "$@train#handlers[: -1 if dist.get_rank() > 0 else None]",
            **engine,
        },
    }
    saver = {"_target_": "CheckpointSaver", "save_dir": own_folder, "save_dict": {"model": "@network"}}
    validate = zoo_section(cases[6:], random=False) | {
        "handlers": [
            {**saver, "save_key_metric": True, "key_metric_filename": "model.pt"},
            {"_target_": "MetricsSaver", "save_dir": "@output_dir", "metrics": "*"},
        ],
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "val_data_loader": "@validate#dataloader",
            "postprocessing": {
                "_target_": "AsDiscreted",
                "keys": ["pred", "label"],
                "argmax": [True, False],
                "to_onehot": 3,
            },
            "key_val_metric": {
                "dice": {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
            },
            "val_handlers": "$None if dist.get_rank() > 0 else @validate#handlers",
            **engine,
        },
    }
    return {
        "imports": ["$import torch.distributed as dist"],
        "network": "$torch.nn.parallel.DistributedDataParallel(torch.nn.Conv3d(1, 3, 1))",
        "train": train,
        "validate": validate,
        "initialize": ["$dist.init_process_group('gloo')"],
        "run": ["$@train#trainer.run()"],
        "finalize": ["$dist.destroy_process_group()"],
    }


def test_the_overlay_gives_a_zoo_bundle_one_cache_and_one_writer(dataset, tmp_path):
    images = sorted(dataset.glob("imagesTr/*"))[:9]
    cases = [{"name": p.name, "image": str(p), "label": str(dataset / "labelsTr" / p.name)} for p in images]
    (tmp_path / "train.json").write_text(json.dumps(zoo_bundle(cases)))
    files = [str(tmp_path / "train.json"), str(EXAMPLES / "zoo_overlay.json")]
    words = ["run", f"--config_file={files!r}", f"--output_dir={tmp_path}"]
    job = harness.start_ranks(harness.bundle_main, words, ranks=2).succeed()
    assert sorted((tmp_path / "tally").read_text().split()) == [case["name"] for case in cases]
    assert harness.files_in(tmp_path) == ["metrics.csv", "rank_0/model.pt", "tally", "train.json"]
    assert job.output.count("Epoch: 2/2, Iter: 3/3") == 1


def plain_ddp(dataset, folder):
    os.environ["RANKWISE_CACHE"] = str(folder / "cache")
    sys.path.insert(0, str(EXAMPLES))
    torch.save(importlib.import_module("plain_ddp").main(str(dataset)).state_dict(), folder / os.environ["RANK"])
    assert not dist.is_initialized()


def test_the_plain_script_trains_on_one_cache(dataset, tmp_path):
    job = harness.start_ranks(plain_ddp, dataset, tmp_path, ranks=2).succeed()
    assert job.output.count("epoch 2: last loss") == 1
    torch.testing.assert_close(torch.load(tmp_path / "0"), torch.load(tmp_path / "1"), rtol=0, atol=0)
    assert len(list(tmp_path.rglob("*.case"))) == 10


WATCHED = """
import sys
import lightning
from monai.transforms import Lambdad
from lightning_data import Cases, Segmenter

def note(path):
    with open("preprocessed", "a") as file:
        print(path, file=file)
    return path

class Seen(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        with open(f"epoch_{trainer.current_epoch}", "a") as file:
            print(*batch["image"].meta["filename_or_obj"], sep="\\n", file=file)

if __name__ == "__main__":
    data, strategy, partitioned, sampler = sys.argv[1:]
    cases = Cases(data, partitioned == "True")
    cases.steps.insert(0, Lambdad("image", note, track_meta=False))
    lightning.Trainer(
        devices=2, strategy=strategy, max_epochs=2, logger=False, enable_checkpointing=False, callbacks=[Seen()],
        use_distributed_sampler=sampler == "True",
    ).fit(Segmenter(), datamodule=cases)
"""


def fit(folder, *words):
    (folder / "watched.py").write_text(WATCHED)
    path = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "RANKWISE_CACHE": str(folder / "cache")}
    command = [sys.executable, "watched.py", *map(str, words)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@needs_lightning
@pytest.mark.parametrize(("strategy", "partitioned"), [("ddp", False), ("ddp_spawn", False), ("ddp", True)])
def test_lightning_preprocesses_each_case_once_and_sees_all(strategy, partitioned, dataset, tmp_path):
    result = fit(tmp_path, dataset, strategy, partitioned, not partitioned)
    assert result.returncode == 0, result.stderr
    for name in ("preprocessed", "epoch_0", "epoch_1"):
        assert sorted(map(Path, (tmp_path / name).read_text().split())) == sorted(dataset.glob("imagesTr/*"))


@pytest.mark.slow
@needs_lightning
def test_lightnings_own_sampler_on_a_partitioned_dataset_is_an_error(dataset, tmp_path):
    result = fit(tmp_path, dataset, "ddp", True, True)
    assert result.returncode and "use_distributed_sampler=False" in result.stderr
    assert not (tmp_path / "epoch_0").exists()


def manuals_script(folder):
    os.chdir(folder)
    section = (harness.ROOT / "docs/python.md").read_text().partition("## The trainer in a script")[2]
    (script,) = re.findall(r"```python\n(.*?)```", section, re.S)
    exec(script, {})


def test_the_manuals_script_trains_alike_on_one_and_two_ranks(dataset, tmp_path):
    runs = []
    for ranks in (1, 2):
        shutil.copytree(dataset, tmp_path / f"{ranks}/DATA")
        harness.start_ranks(manuals_script, tmp_path / f"{ranks}", ranks=ranks).succeed()
        runs.append(tmp_path / f"{ranks}/runs/script")
    one, two = map(harness.losses, runs)
    assert two == pytest.approx(one, abs=1e-5) and len(one) == 6 and one[-1] < one[0]
    assert [(record["cases"], record["dice"] > 0) for record in harness.records(runs[1], "validation")] == [
        (3, True)
    ] * 3
    assert "nothing to do" in harness.start_ranks(manuals_script, tmp_path / "2").succeed().output
