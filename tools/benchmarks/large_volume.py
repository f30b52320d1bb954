"""What predicting a large CT with many classes takes, from file to file, and what a half and a quarter of it take."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.plan.plan import Plan
from rankwise_tools import catalogue
from rankwise_tools.data import phantoms
from rankwise_tools.running.launch import bundle_command

SHAPE = (512, 512, 600)
CLASSES = 100
PATCH = [64, 32, 20]
# Overlap costs time but no memory.
OVERLAP = 0


class Nearest(torch.nn.Module):
    """Favours the class nearest to a voxel's value, so that the right answer is known."""

    def __init__(self) -> None:
        super().__init__()
        self.values = torch.nn.Parameter(torch.arange(CLASSES, dtype=torch.float32).view(-1, 1, 1, 1))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(-(self.values**2), 2 * self.values, image)


def _write_model(folder: Path) -> None:
    folder.mkdir()
    torch.save(Nearest().state_dict(), folder / "model.pt")
    network = {"_target_": "benchmarks.large_volume.Nearest"}
    labels = Labels.of_dataset({}, range(CLASSES))
    plan = Plan("dynunet_ddp", ["CT"], labels, "RAS", [1.0] * 3, "cubic", [{"scheme": "none"}], PATCH, 1, network)
    plan.save(folder / "plan.json")


def _volume(shape: Sequence[int]) -> np.ndarray:
    x, y, z = (np.arange(size, dtype=np.int16) // 16 for size in shape)
    return ((7 * z[:, None, None] + 3 * y[:, None] + x) % CLASSES).T


def run(shape: Sequence[int] = SHAPE) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        _write_model(root / "models")
        phantoms.save(root / "images" / "ct.nii.gz", _volume(shape), np.diag([-1.0, -1.0, 1.0, 1.0]))
        options: dict[str, Any] = {
            "dataset_dir": root / "images",
            "checkpoint": root / "models" / "model.pt",
            "output_dir": root / "out",
        }
        options |= {"overlap": OVERLAP, "device": "cpu", "precision": "fp32"}
        started = time.perf_counter()
        command = bundle_command(catalogue.config_files("dynunet_ddp", "inference"), options)
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        seconds = time.perf_counter() - started
        if status:
            raise RuntimeError("The prediction failed; its message is above.")
        prediction: Any = nib.load(root / "out" / "ct.nii.gz")
        wrong = int((np.asarray(prediction.dataobj) != _volume(shape)).sum())
    return {
        "shape": shape,
        "classes": CLASSES,
        "peak_resident_gib": round(usage.ru_maxrss / 2**20, 2),
        "all_logits_gib": round(np.prod(shape) * CLASSES * 4 / 2**30, 1),
        "wrong_voxels": wrong,
        "seconds": round(seconds, 1),
    }


if __name__ == "__main__":
    print(json.dumps([run((*SHAPE[:2], SHAPE[2] // parts)) for parts in (4, 2, 1)], indent=2))
