"""The zoo's spleen bundle, as it is and adopted: `python -m benchmarks.adopted [full_size|dice]`.

`full_size` finds the spleen in ten cases of CHAOS with the bundle's own crops and network, for three epochs. `dice`
trains on Hippocampus, with crops of 32³. Both validate after every epoch, and time those after the first. Memory is the
peak of the PSS of all of a job's processes.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from benchmarks import workspace
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise_tools.running.adopt import adopt

KEYS = ["image", "label"]
NORMALISE = {"_target_": "NormalizeIntensityd", "keys": "image"}
FULL_SIZE = {
    "epochs": 3,
    "train#dataset#data": "$[{'image': i, 'label': l} for i, l in zip(@images[:8], @labels[:8])]",
    "validate#dataset#data": "$[{'image': i, 'label': l} for i, l in zip(@images[-2:], @labels[-2:])]",
    "train#deterministic_transforms#4": {"_target_": "ScaleIntensityd", "keys": "image"},
    "+train#deterministic_transforms": [
        {"_target_": "MapLabelValued", "keys": "label", "orig_labels": [1, 2, 3, 4], "target_labels": [0, 0, 0, 1]},
        {"_target_": "SpatialPadd", "keys": KEYS, "spatial_size": [96] * 3},
    ],
}
DICE = {
    "epochs": 4,
    "network_def#out_channels": 3,
    "train#deterministic_transforms#3#pixdim": [1, 1, 1],
    "train#deterministic_transforms#4": NORMALISE,
    "+train#deterministic_transforms": [{"_target_": "SpatialPadd", "keys": KEYS, "spatial_size": [32] * 3}],
    "train#random_transforms#0#spatial_size": [32] * 3,
    "train#random_transforms#0#image_key": None,
    "train#postprocessing#transforms#1#to_onehot": 3,
    "validate#inferer#roi_size": [32] * 3,
    "train#dataset#data": "$[{'image': i, 'label': l} for i, l in zip(@images[:-40], @labels[:-40])]",
    "validate#dataset#data": "$[{'image': i, 'label': l} for i, l in zip(@images[-40:], @labels[-40:])]",
}
# The zoo's multi_gpu_train.json, on gloo. Each rank takes half of the batch, so that it stays the recipe's.
ON_CPUS = {
    "device": "cpu",
    "network#device_ids": None,
    "train#dataloader#batch_size": 1,
    "initialize#1": "$dist.init_process_group('gloo')",
    "initialize#2": "$None",
}


class Stopwatch:
    """Notes the end of each epoch, with its validation's Dice."""

    def __init__(self, validator: Any, path: str) -> None:
        self.validator, self.path = validator, Path(path)
        self.epochs: list[tuple[float, float]] = []

    def attach(self, _: Any) -> None:
        from ignite.engine import Events

        self.validator.add_event_handler(Events.COMPLETED, self._note)

    def _note(self, validator: Any) -> None:
        self.epochs.append((time.perf_counter(), validator.state.metrics["val_mean_dice"]))
        if validator.state.rank == 0:
            write_json(self.path, self.epochs)


def _peak_gib(process: psutil.Popen) -> float:
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True))))
        time.sleep(2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return peak / 2**30


def _measure(overlay: dict[str, Any], adopted: bool, ranks: int, seed: int = 123, **flags: str) -> dict[str, float]:
    with workspace.scratch() as scratch:
        source = workspace.public("zoo") / "spleen_ct_segmentation"
        bundle = shutil.copytree(source, scratch / "bundle", copy_function=shutil.copyfile)
        (bundle / "configs").chmod(0o700)
        files = ["train.json", *(["rankwise.json"] if adopted else ["multi_gpu_train.json"] if ranks > 1 else [])]
        with redirect_stdout(sys.stderr):
            adopt(str(bundle))
        watch = {"_target_": f"{__spec__.name}.Stopwatch", "validator": "@validate#evaluator", "path": "epochs.json"}
        overlay = {**overlay, "stopwatch": watch, "+initialize": [f"$monai.utils.set_determinism({seed})"]}
        overlay |= {"run": ["$@stopwatch.attach(@train#trainer)", "$@train#trainer.run()"], "cache_dir": "cache"}
        write_json(bundle / "configs/own.json", overlay | (ON_CPUS if ranks > 1 and not adopted else {}))
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
        words = ["-m", "monai.bundle", "run", f"--config_file={[f'configs/{name}' for name in (*files, 'own.json')]}"]
        words += [f"--{name}={value}" for name, value in flags.items()]
        gib = _peak_gib(psutil.Popen([sys.executable, *torchrun, *words], cwd=bundle, stdout=sys.stderr))
        ends, dice = zip(*read_json(bundle / "epochs.json"), strict=True)
    return {"epoch_seconds": statistics.median(b - a for a, b in pairwise(ends)), "gib": gib, "dice": dice[-1]}


def full_size() -> dict[str, Any]:
    overlay = {**FULL_SIZE, "dataset_dir": str(workspace.public("CHAOS"))}
    sides = {"stock": (False, 1), "adopted": (True, 1), "stock_two_ranks": (False, 2), "adopted_two_ranks": (True, 2)}
    results = {name: _measure(overlay, *side) for name, side in sides.items()}
    return {**results, "adopted_two_ranks_auto": _measure(overlay, True, 2, precision="auto")}


def dice(seeds: tuple[int, ...] = (123, 1)) -> dict[str, Any]:
    overlay = {**DICE, "dataset_dir": str(workspace.hippocampus_source())}
    return {
        str(seed): {"stock": _measure(overlay, False, 1, seed), "adopted_two_ranks": _measure(overlay, True, 2, seed)}
        for seed in seeds
    }


if __name__ == "__main__":
    rows = {"full_size": full_size, "dice": dice}
    print(json.dumps({name: rows[name]() for name in sys.argv[1:] or rows}, indent=4))  # type: ignore[operator]
