"""torchrun, `torch.multiprocessing.spawn` and `rankwise launch` on the same two-rank job: start-up and step time."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rankwise_tools import catalogue
from rankwise_tools.arguments import as_flags
from rankwise_tools.data import phantoms
from rankwise_tools.running.launch import bundle_command, free_port

RANKS = 2
SCHEDULE = {"epochs": 1, "steps_per_epoch": 30, "fold": "all"}


def _rank(rank: int, port: int, arguments: dict[str, Any]) -> None:
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    import monai.bundle

    monai.bundle.run(**arguments)


def _spawn(arguments: str) -> None:
    import torch

    torch.multiprocessing.spawn(_rank, (free_port(), json.loads(arguments)), nprocs=RANKS)


def _command(launcher: str, options: dict[str, Any]) -> list[str]:
    configs = catalogue.config_files("dynunet_ddp", quick=True, ranks=RANKS)
    if launcher == "spawn":
        return [sys.executable, "-m", "benchmarks.launchers", json.dumps({"config_file": configs, **options})]
    if launcher == "torchrun":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={RANKS}"]
        return [*torchrun, "--no-python", *bundle_command(configs, options)]
    launch = [sys.executable, "-m", "rankwise_tools", "launch", "dynunet_ddp"]
    return [*launch, *as_flags({"quick": True, "nproc": RANKS, **options})]


def run() -> dict[str, dict[str, float]]:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        data = phantoms.write_decathlon(Path(folder, "data"), 10, (28, 28, 28))
        for launcher in ("torchrun", "spawn", "rankwise launch"):
            output = Path(folder, launcher)
            options = {"dataset_dir": str(data), "output_dir": str(output), "cache_dir": str(output / "cache")}
            began = time.perf_counter()
            subprocess.run(_command(launcher, options | SCHEDULE), check=True, capture_output=True)
            seconds = time.perf_counter() - began
            lines = (output / "metrics.jsonl").read_text().splitlines()
            steps = [RANKS / json.loads(line)["samples_per_second"] for line in lines]
            results[launcher] = {"step_seconds": statistics.median(steps), "other_seconds": seconds - sum(steps)}
    return results


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _spawn(sys.argv[1])
    else:
        print(json.dumps(run(), indent=2))
