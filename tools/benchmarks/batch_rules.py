"""Which rule keeps the Dice under `batch_scale`: `python -m benchmarks.batch_rules sgd:4:1.5:1:20 adamw:1 ...`.

A trial is optimiser:scale[:rate:memory:warm_up[:seed]], with the fields of `Rule`; left out, the product's. It runs
the quick recipe on a cheap stand-in: the training cases of Hippocampus's fold 0 at half the resolution, a fifth of them
held out. So no case that a result is quoted on takes part in the choice.

At a scale of 4, SGD scored 0.859 by the rule, 0.689 with its momentum unchanged, and 0.848 at a scale of 1. AdamW
scored 0.875 by the rule, 0.868 with its betas unchanged, and 0.876 at a scale of 1.
"""

import json
import multiprocessing
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import monai.bundle
import nibabel
import numpy as np
from scipy import ndimage

from benchmarks import short_runs, workspace
from benchmarks.sides.ours import seen
from rankwise.segmentation.report.run import Run
from rankwise.segmentation.training import batch_scale
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms

CONFIGS = catalogue.find("dynunet_ddp") / "configs"
SMALL = {"patch_size": [16, 24, 16], "network_def#filters": [8, 16, 32], "val_interval": 1000, "num_workers": 0}
RECIPE = json.loads((CONFIGS / "train.json").read_text())
OPTIMISERS = {"adamw": {}, "sgd": {key: RECIPE[key] for key in ("optimizer", "learning_rate")}}


@dataclass
class Rule:
    """At a scale of k the rate grows by k ** `rate`, along a line over `warm_up` steps.

    Momentum and betas are raised to k ** `memory`. Weight decay shrinks the weights as much for each sample as before.
    """

    rate: float
    memory: float
    warm_up: int

    def values(self, group: dict[str, Any], scale: int, step: int) -> dict[str, Any]:
        growth, power = scale**self.rate, scale**self.memory
        memory: dict[str, Any]
        if "betas" in group:
            memory, reach = {"betas": tuple(beta**power for beta in group["betas"])}, growth
        else:
            memory = {"momentum": group["momentum"] ** power}
            reach = growth * (1 - group["momentum"]) / (1 - memory["momentum"])
        rate = group["lr"] * (1 + (growth - 1) * min(step / max(self.warm_up, 1), 1))
        return {"lr": rate, "weight_decay": group["weight_decay"] * scale / reach, **memory}


def _write_stand_in(path: Path) -> None:
    source = workspace.hippocampus_source()
    entries = []
    for name in short_runs.fold_0(source)["train"]:
        entry = {"image": f"imagesTr/{name}.nii.gz", "label": f"labelsTr/{name}.nii.gz"}
        image, label = (np.asarray(nibabel.load(source / file).dataobj) for file in entry.values())  # type: ignore[attr-defined]
        arrays = ndimage.gaussian_filter(image.astype(np.float32), 0.6), label.astype(np.uint8)
        for file, array in zip(entry.values(), arrays, strict=True):
            (path / file).parent.mkdir(parents=True, exist_ok=True)
            phantoms.save(path / file, array[::2, ::2, ::2], np.diag([2.0, 2.0, 2.0, 1.0]))
        entries.append(entry)
    description = json.loads((source / "dataset.json").read_text()) | {"training": entries, "test": []}
    (path / "dataset.json").write_text(json.dumps(description | {"numTraining": len(entries), "numTest": 0}))


def stand_in() -> Path:
    return workspace.kept("hippocampus_stand_in", _write_stand_in)


def _train(options: dict[str, Any], rule: Rule | None) -> None:
    def values(self: batch_scale.Scaled, group: dict[str, Any]) -> dict[str, Any]:
        assert rule is not None
        return rule.values(group, self.scale, seen["engine"].state.iteration)

    if rule:
        batch_scale.Scaled.values = values  # type: ignore[method-assign]
    options["+train#handlers"] = [{"_target_": "benchmarks.sides.ours.Stopwatch"}]  # it notes the engine
    monai.bundle.run(config_file=[str(CONFIGS / name) for name in ("train.json", "quick.json")], **options)


def trial(text: str) -> dict[str, Any]:
    optimiser, scale, *fields = text.split(":")
    rule = Rule(float(fields[0]), float(fields[1]), int(fields[2])) if fields else None
    data = stand_in()
    with workspace.scratch() as scratch:
        seed = int(fields[3]) if len(fields) > 3 else 0
        options = {**SMALL, **OPTIMISERS[optimiser], "batch_scale": int(scale), "seed": seed}
        options |= {
            "dataset_dir": str(data),
            "output_dir": str(scratch),
            "cache_dir": str(workspace.folder() / "cache"),
        }
        process = multiprocessing.get_context("fork").Process(target=_train, args=(options, rule))
        process.start()
        process.join()
        run = Run(scratch)
        return {"trial": text, "dice": run.validations[-1]["mean_dice"] if run.validations else run.status["reason"]}


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(json.dumps(trial(argument)), flush=True)
