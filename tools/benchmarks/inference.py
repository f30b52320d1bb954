"""Prediction from the first file read to the last one written, against both peers: `python -m benchmarks.inference`.

Every side has an overlap of 0.5, Gaussian blending, no mirroring and untrained weights. On the CPU each has one core,
and the BraTS network has a quarter of its width, so that a case takes seconds and not minutes.
"""

import json
import shutil
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call

ROUNDS = 3


def _checkpoint(task: workspace.Task) -> Path:
    def train(path: Path) -> None:
        with workspace.scratch() as scratch:
            options: dict[str, Any] = {"output_dir": path, "learning_rate": 1e-9}
            call("ours", "training", None, task={**task, "batch": 1}, scratch=scratch, steps=1, **options)

    return workspace.kept(f"models/{task['raw'].name}_{task['filters'][0]}", train) / "models" / "model.pt"


def _round(task: workspace.Task, cases: int, cores: int | None) -> dict[str, float]:
    checkpoint, preprocessed = _checkpoint(task), workspace.nnunet_preprocessed(task)
    with workspace.scratch() as scratch:
        shared: dict[str, Any] = {"images": scratch / "images", "scratch": scratch}
        shared["images"].mkdir()
        for file in sorted(task["raw"].glob("imagesTr/*"))[: cases * task["channels"]]:
            shutil.copy(file, shared["images"])
        stock = {**shared, "task": task, "channels_last": workspace.has_cuda()}
        return {
            "MONAI": call("stock", "inference", cores, **stock),
            "ours": call("ours", "inference", cores, checkpoint=checkpoint, **shared),
            "nnU-Net": call("nnunet", "inference", cores, task=task, preprocessed=preprocessed, **shared),
            "tuned": call("stock", "inference", cores, **stock, tuned=True),
        }


def _measure(task: workspace.Task, cases: int, cores: int | None) -> dict[str, Any]:
    rounds = [_round(task, cases, cores) for _ in range(ROUNDS)]
    peers = {side: median(seconds[side] for seconds in rounds) for side in rounds[0]}
    ours, tuned = peers.pop("ours"), peers.pop("tuned")
    return {
        "cases": cases,
        "rankwise_seconds": ours,
        "peer_seconds": peers,
        "monai_tuned_seconds": tuned,
        "speedup": min(peers.values()) / ours,
        "rounds": rounds,
    }


def run() -> dict[str, Any]:
    organs, brains = workspace.organs(), workspace.brains()
    if workspace.has_cuda():
        return {"small": _measure(organs, 20, None), "brats": _measure(brains, 4, None)}
    narrow = {**brains, "filters": [width // 4 for width in brains["filters"]]}
    return {"small": _measure(organs, 12, 1), "brats": _measure(narrow, 1, 1)}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
