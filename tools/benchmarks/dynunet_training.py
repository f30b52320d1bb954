"""DynUNet's training, loader and all, against both peers: `python -m benchmarks.dynunet_training`.

On the CPU: nnU-Net's network and patch for Hippocampus, on one core. On CUDA: those for BraTS, with all cores.
Where the CPU has native bf16, all sides use it. nnU-Net would not, so its step is wrapped in autocast.
"""

import json
from typing import Any

from benchmarks import workspace
from benchmarks.processes import call

MONAI_VARIANTS: dict[str, dict[str, Any]] = {
    "MONAI": {},
    "MONAI, channels-last": {"channels_last": True},
    "MONAI, compiled": {"compiled": True},
}


def run(steps: int | None = None) -> dict[str, Any]:
    cuda = workspace.has_cuda()
    task, cores = (workspace.brains(), None) if cuda else (workspace.organs(), 1)
    shared: dict[str, Any] = {"task": task, "steps": steps or (60 if cuda else 6)}
    preprocessed = workspace.nnunet_preprocessed(task)
    with workspace.scratch() as scratch:
        # On a GPU, a run of the published length compiles.
        ours = call("ours", "training", cores, scratch=scratch, compile=cuda, **shared)
        shared["amp"] = ours["precision"] != "fp32"
        peers = {"nnU-Net": call("nnunet", "training", cores, preprocessed=preprocessed, scratch=scratch, **shared)}
    peers |= {name: call("stock", "training", cores, **shared, **variant) for name, variant in MONAI_VARIANTS.items()}
    fastest = max(peer["patches_per_second"] for peer in peers.values())
    result = {"rankwise": ours, "peers": peers, "speedup": ours["patches_per_second"] / fastest}
    if not cuda:
        best = max(MONAI_VARIANTS, key=lambda name: peers[name]["patches_per_second"])
        result["monai_tuned"] = call("stock", "training", cores, **shared, **MONAI_VARIANTS[best], tuned=True)
    return result


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
