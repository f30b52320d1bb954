"""DynUNet's and Swin UNETR's training on one GPU, loader and all, against stock MONAI: `python -m benchmarks.gpu`."""

import json
from collections.abc import Callable
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call

Result = dict[str, Any]
SMALL_DYNUNET = {"filters": [4, 8, 8, 8], "patch": [16, 24, 16]}
# Each makes a task, at the published size or, if `small`, at one for the CPU.
NETWORKS: dict[str, Callable[[bool], workspace.Task]] = {
    "dynunet": lambda small: workspace.organs() | SMALL_DYNUNET if small else workspace.brains(),
    "swin": lambda small: workspace.abdomens(small) | ({"batch": 1} if small else {}),
}


def compare(ours: Result, peers: Result) -> Result:
    fastest = max(peer["patches_per_second"] for peer in peers.values())
    return {"rankwise": ours, "peers": peers, "speedup": ours["patches_per_second"] / fastest}


def run() -> Result:
    if not workspace.has_cuda():
        raise SystemExit("This benchmark needs a GPU that torch can use.")
    results = {}
    for network, make in NETWORKS.items():
        task = make(False)
        with workspace.scratch() as scratch:
            ours = call("ours", "long_run", None, task=task, scratch=scratch)
        results[network] = compare(ours, call("stock", "best_settings", None, task=task))
    return results


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
