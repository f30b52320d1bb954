"""`quick.json` on real MR and CT, and a plain MONAI script given the same time: `python -m benchmarks.quick_curves`.

Ours runs once, on two ranks from a cold cache, with validation on the clock. The script's rate decays over that time,
it uses bf16 where we do, and it is scored afterwards on its own resampled grids.
"""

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


def peer(name: str, budget: float) -> dice_curve.Curve:
    data, bf16 = workspace.public(name).absolute(), workspace.machine()["native_bf16"]
    if (listed := data / "splits_final.json").exists():
        folds = read_json(listed)
    else:
        folds = nnunet_split([Case(label.name.removesuffix(".nii.gz"), []) for label in data.glob("labelsTr/*")])
    task = {"raw": data, "channels": 1, "batch": 2, "filters": FILTERS, **TASKS[name]}
    arguments = {"task": task, "validation": folds[0]["val"], "budget": budget, "adamw": ADAMW, "amp": bf16}
    curve: dice_curve.Curve = call("stock", "dice_curve", 2, started=time.time(), points=3, **arguments)
    return curve


def _race(name: str) -> dict[str, Any]:
    result = ours(name)
    budget = result["rankwise"][-1]["seconds"]
    return result | {"monai": peer(name, budget)}


def acdc() -> dict[str, Any]:
    return _race("ACDC")


def openkbp() -> dict[str, Any]:
    return _race("OpenKBP")


if __name__ == "__main__":
    print(json.dumps({name: _race(name) for name in TASKS}, indent=4))
