"""An imported model on one large CT, from file to file: `python -m benchmarks.imported_model`.

The peers are `nnUNetv2_predict`, and on a CPU the same network under OpenVINO and ONNX Runtime, whose packages it
needs. Each is compared with ours at its own precision, and only OpenVINO has bf16.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from benchmarks import workspace
from benchmarks.processes import call, measured, nnunet_python
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms
from rankwise_tools.running.launch import bundle_command

SHAPE, SPACING = (512, 512, 300), (0.8, 0.8, 1.5)
RUNTIMES = {"OpenVINO": ("fp32", "bf16"), "ONNX Runtime": ("fp32",)}


def _model(task: workspace.Task) -> Path:
    """A folder with nnU-Net's results in `nnunet`, and their import in `run`."""

    def make(path: Path) -> None:
        call("nnunet", "save_untrained", task=task, preprocessed=workspace.nnunet_preprocessed(task), scratch=path)
        words = ["import", path / "nnunet", "--output_dir", path / "run", "--storage_order", "LPS"]
        subprocess.run([sys.executable, "-m", "rankwise_tools", *map(str, words)], stdout=sys.stderr, check=True)

    return workspace.kept(f"models/{task['raw'].name}", make)


def _scan(shape: Sequence[int]) -> Path:
    def make(path: Path) -> None:
        image, label = phantoms.organ(0, shape)
        image[label == 0] -= 1100  # air
        phantoms.save(path / "ct_0000.nii.gz", image, np.diag([*np.multiply(SPACING, [-1, -1, 1]), 1.0]))

    return workspace.kept(f"ct_{'x'.join(map(str, shape))}", make)


def _side(command: Sequence[Any], output: Path, ours: Path, **environment: str) -> dict[str, float]:
    cost = measured(command, **environment)
    masks: list[Any] = [nib.load(next(folder.glob("ct*.nii.gz"))) for folder in (ours, output)]
    first, second = (np.asarray(mask.dataobj) for mask in masks)
    return {**cost, "equal_foreground": float((first == second)[(first > 0) | (second > 0)].mean())}


def _at(precision: str, task: workspace.Task, images: Path, scratch: Path) -> dict[str, dict[str, float]]:
    model, device, ours = _model(task), "cuda" if workspace.has_cuda() else "cpu", scratch / "ours"
    options = {"dataset_dir": images, "checkpoint": model / "run/models/model.pt", "precision": precision}
    command = bundle_command(catalogue.config_files("dynunet_ddp", "inference"), {**options, "output_dir": ours})
    sides = {"rankwise": measured(command)}
    for name in [name for name, precisions in RUNTIMES.items() if precision in precisions and device == "cpu"]:
        words = [sys.executable, "-m", "benchmarks.sides.runtimes", name, precision, _exported(model), images]
        sides[name] = _side([*words, scratch / name], scratch / name, ours)
    if precision != "bf16":
        flags = ["-d", task["raw"].name, "-c", "3d_fullres", "-f", "all", "-device", device, "--disable_tta"]
        flags += ["-npp", "0", "-nps", "0", "-i", images, "-o", scratch / "theirs", "--disable_progress_bar"]
        words = [Path(nnunet_python()).with_name("nnUNetv2_predict"), *flags]
        sides["nnU-Net"] = _side(words, scratch / "theirs", ours, nnUNet_results=str(model / "nnunet"))
    return sides


def _exported(model: Path) -> Path:
    if not (model / "run/models/model.onnx").exists():
        words = ["export", model / "run", "--format", "onnx"]
        subprocess.run([sys.executable, "-m", "rankwise_tools", *map(str, words)], stdout=sys.stderr, check=True)
    return model / "run"


def run(shape: Sequence[int] = SHAPE) -> dict[str, Any]:
    task, machine, sides = workspace.bodies(), workspace.machine(), {}
    for precision in ["fp16"] if machine["gpu"] else ["fp32", "bf16"][: 1 + machine["native_bf16"]]:
        with workspace.scratch() as scratch:
            sides[precision] = _at(precision, task, _scan(shape), scratch)
    return {"shape": shape, "classes": task["classes"], "sides": sides}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
