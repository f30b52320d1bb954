"""A first run that needs no data."""

import tempfile
from pathlib import Path
from typing import Any

from rankwise_tools import catalogue
from rankwise_tools.data import phantoms
from rankwise_tools.running.launch import bundle_command, gpu_count, run_job
from rankwise_tools.terminal import close, typed

RANKS = 2


def demo(output_dir: Any = None) -> Path:
    """Train, evaluate and predict on generated phantoms, with two ranks.

    Args:
        output_dir: left out, a new temporary folder.
    """
    root = Path(output_dir or tempfile.mkdtemp(prefix="rankwise-demo-")).absolute()
    data, model = root / "phantoms", root / "train" / "models" / "model.pt"
    if not (data / "dataset.json").exists():
        phantoms.write_decathlon(data, cases=20, shape=(28, 28, 28))
    device = "auto" if gpu_count() >= RANKS else "cpu"
    steps: dict[str, dict[str, Any]] = {
        "train": {"dataset_dir": data, "epochs": 4, "steps_per_epoch": 25, "val_interval": 1, "learning_rate": 0.005},
        "evaluate": {"dataset_dir": data, "checkpoint": model},
        "inference": {"dataset_dir": data / "imagesTr", "checkpoint": model},
    }
    for task, overrides in steps.items():
        print(f"\n=== {task} ===", flush=True)
        overrides |= {"output_dir": root / task, "cache_dir": root / "cache", "device": device}
        configs = catalogue.config_files("dynunet_ddp", task, quick=task == "train", ranks=RANKS)
        run_job(bundle_command(configs, overrides), RANKS)
    files = {"Run": root / "train", "Scores": root / "evaluate" / "cases.csv", "Masks": root / "inference"}
    close("Training, evaluation and prediction work here.", files, [typed("fetch", "Task04_Hippocampus")])
    return root
