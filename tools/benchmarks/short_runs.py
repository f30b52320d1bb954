"""Many short runs on Hippocampus, each in a fork of a process that has done its imports."""

import json
import multiprocessing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import monai.bundle
import torch._dynamo  # noqa: F401  (an optimiser would import it in every run)

from benchmarks import workspace
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.splits import nnunet_split
from rankwise.segmentation.report.run import Run
from rankwise_tools import catalogue


def fold_0(data: Path) -> dict[str, list[str]]:
    """The names of its `train` and `val` cases."""
    return nnunet_split([Case(label.name.removesuffix(".nii.gz"), []) for label in data.glob("labelsTr/[!.]*")])[0]


def write_datalist(
    path: Path, training: Sequence[str], validation: Sequence[str] = (), labelled: bool = True, channel: str = ""
) -> str:
    def entry(name: str) -> dict[str, str]:
        return {"image": f"imagesTr/{name}{channel}.nii.gz"} | (
            {"label": f"labelsTr/{name}.nii.gz"} if labelled else {}
        )

    parts = {"training": training, "validation": validation}
    path.write_text(json.dumps({part: [*map(entry, names)] for part, names in parts.items() if names}))
    return str(path)


def run(bundle: str, task: str, data: Path, output: Path, steps: int, options: dict[str, Any]) -> Run:
    """The quick recipe in one process, for `steps` steps with one validation at their end."""
    options = {"epochs": steps // 10, "steps_per_epoch": 10, "val_interval": steps, "num_workers": 0, **options}
    options |= {"dataset_dir": str(data), "output_dir": str(output), "cache_dir": str(workspace.folder() / "cache")}
    options["config_file"] = catalogue.config_files(bundle, task, quick=True)
    process = multiprocessing.get_context("fork").Process(target=monai.bundle.run, kwargs=options)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"The run in {output} failed; its message is above.")
    return Run(output)
