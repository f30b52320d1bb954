"""`quick.json` on real MR and CT, and two peers that get the time it took: `python -m benchmarks.quick_curves`."""

import json
import time
from typing import Any

import torch

from benchmarks import dice_curve, workspace
from benchmarks.processes import call
from rankwise.reading import read_json
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.splits import nnunet_split

# What a user would write into a MONAI tutorial: the median spacing, and a network that suits it.
FILTERS = [8, 16, 64, 128, 128]
TASKS: dict[str, workspace.Task] = {
    "ACDC": {
        "classes": 4,
        "spacing": [1.5625, 1.5625, 10.0],
        "patch": [112, 128, 8],
        "strides": [[1, 1, 1], [2, 2, 1], [2, 2, 1], [2, 2, 2], [2, 2, 1]],
        "kernels": [[3, 3, 1]] * 2 + [[3, 3, 3]] * 3,
        "turns": [0, 0, 1],
    },
    "OpenKBP": {"classes": 6, "spacing": [3.9, 3.9, 2.5], "patch": [48, 48, 48], "window": [-175, 250]},
}
ADAMW = {"lr": 0.006, "weight_decay": 0.01, "betas": [0.9, 0.95]}


def yardstick() -> float:
    """Seconds for forward and backward of one convolution on two threads, by which to scale times to another CPU."""
    torch.set_num_threads(2)
    layer, image, times = torch.nn.Conv3d(32, 32, 3, padding=1), torch.randn(2, 32, 32, 32, 32, requires_grad=True), []
    for _ in range(21):
        began = time.perf_counter()
        layer(image).sum().backward()
        times.append(time.perf_counter() - began)
    return sorted(times)[len(times) // 2]


def ours(name: str) -> dict[str, Any]:
    seconds = yardstick()
    curve, last = dice_curve.quick_run(workspace.public(name))
    return {"yardstick_seconds": seconds, "rankwise": curve, "classes": last["dice"]}


def peer(side: str, name: str, budget: float) -> dice_curve.Curve:
    data, bf16 = workspace.public(name).absolute(), workspace.machine()["native_bf16"]
    if (listed := data / "splits_final.json").exists():
        folds = read_json(listed)
    else:
        folds = nnunet_split([Case(label.name.removesuffix(".nii.gz"), []) for label in data.glob("labelsTr/*")])
    with workspace.scratch() as scratch:
        (raw := scratch / f"Dataset100_{name}").symlink_to(data)
        task = {"raw": raw, "channels": 1, "batch": 2, "filters": FILTERS, "bf16": bf16, **TASKS[name]}
        own = {"scratch": scratch, "points": 1} if side == "nnunet" else {"adamw": ADAMW, "points": 3, "amp": bf16}
        arguments = {"task": task, "validation": folds[0]["val"], "budget": budget, **own}
        curve: dice_curve.Curve = call(side, "dice_curve", 2, started=time.time(), **arguments)
    return curve


def _race(name: str) -> dict[str, Any]:
    result = ours(name)
    budget = result["rankwise"][-1]["seconds"]
    return result | {"monai": peer("stock", name, budget), "nnunet": peer("nnunet", name, budget)}


def acdc() -> dict[str, Any]:
    return _race("ACDC")


def openkbp() -> dict[str, Any]:
    return _race("OpenKBP")


if __name__ == "__main__":
    print(json.dumps({name: _race(name) for name in TASKS}, indent=4))
