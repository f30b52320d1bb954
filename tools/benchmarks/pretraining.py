"""Five labelled cases, pre-trained against from scratch: `python -m benchmarks.pretraining [resenc] [swin]`.

A masked autoencoder learns from the images of the training cases of Hippocampus's fold 0. Each seed then draws five of
those cases, and both sides train on them for the same steps and are scored on the fold's validation cases.
`--stand-in` takes the data of `batch_rules.py` instead, which has none of those, for making choices.

In so few steps the published tenth of the rate costs over 0.2 Dice, so `quick.json` sets `finetune_lr_factor` to 1.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import batch_rules, short_runs, workspace

LABELLED_CASES, SEEDS = 5, (0, 1, 2)
RESIDUAL = {"preset": "resenc_m", "network_def#filters": [8, 16, 32, 64], "learning_rate": 0.006}
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "resenc": ("dynunet_ddp", {**RESIDUAL, "patch_size": [32, 32, 32], "global_batch_size": 2}),
    "swin": ("swin_unetr_btcv", {"feature_size": 12, "patch_size": [32, 64, 32], "learning_rate": 0.004}),
}
STAND_IN = {"patch_size": [16, 16, 16]}


class Study:
    def __init__(self, name: str, folder: Path, stand_in: bool) -> None:
        self.bundle, options = SETTINGS[name]
        self.options = options | (STAND_IN if stand_in and name == "resenc" else {})
        self.data = batch_rules.stand_in() if stand_in else workspace.hippocampus_source()
        self.folder, self.fold = folder, short_runs.fold_0(self.data)

    def pretrain(self, name: str, steps: int, changes: dict[str, Any]) -> str:
        """The file of the weights."""
        datalist = short_runs.write_datalist(self.folder / "images.json", self.fold["train"], labelled=False)
        options = {**self.options, "datalist": datalist, "fold": "all", **changes}
        short_runs.run(self.bundle, "pretrain", self.data, self.folder / name, steps, options)
        return str(self.folder / name / "models" / "model.pt")

    def dice(self, name: str, steps: int, seed: int, changes: dict[str, Any]) -> float:
        chosen = np.random.RandomState(seed).choice(self.fold["train"], LABELLED_CASES, replace=False).tolist()
        datalist = short_runs.write_datalist(self.folder / "labelled.json", chosen, self.fold["val"])
        options = {**self.options, "datalist": datalist, "seed": seed, **changes}
        run = short_runs.run(self.bundle, "train", self.data, self.folder / f"{name}_{seed}", steps, options)
        return round(run.validations[-1]["mean_dice"], 4)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pretraining", description=__doc__)
    parser.add_argument("networks", nargs="+", choices=SETTINGS)
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--pretraining-steps", type=int, default=1500)
    parser.add_argument("--steps", type=int, default=300, help="with labels")
    parser.add_argument("--pretraining", type=json.loads, default={}, help="its further options, as JSON")
    parser.add_argument("--fine-tuning", type=json.loads, default={}, help="the same")
    arguments = parser.parse_args()
    for network in arguments.networks:
        with workspace.scratch() as folder:
            study = Study(network, folder, arguments.stand_in)
            weights = study.pretrain("autoencoder", arguments.pretraining_steps, arguments.pretraining)
            sides = {"scratch": {}, "pretrained": {"pretrained": weights, **arguments.fine_tuning}}
            dice = {side: [study.dice(side, arguments.steps, seed, sides[side]) for seed in SEEDS] for side in sides}
        gain = statistics.mean(dice["pretrained"]) - statistics.mean(dice["scratch"])
        print(f"{network}: {json.dumps({**dice, 'gain': round(gain, 4)})}", flush=True)


if __name__ == "__main__":
    main()
