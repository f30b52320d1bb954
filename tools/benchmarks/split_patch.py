"""One 96³ patch of OpenKBP a step, on two ranks against one, with a core each: `python -m benchmarks.split_patch`.

DynUNet has 32 to 320 features and full augmentation, in fp32. Activations are the tensors that autograd keeps, without
the weights.
"""

import json
from typing import Any

from benchmarks import turns, workspace
from benchmarks.scaling import per_step


def run(rounds: int = 6) -> dict[str, Any]:
    task = {"raw": workspace.public("OpenKBP"), "patch": [96] * 3, "batch": 1, "filters": [32, 64, 128, 256, 320, 320]}
    options = {"device": "cpu", "precision": "fp32", "cache_dir": str(workspace.folder() / "cache")}
    sides = [turns.Side(task, ranks, True, {**options, "ranks_per_patch": ranks}) for ranks in (1, 2)]
    whole, split = turns.run(sides, rounds, steps=1)

    def summary(ranks: list[dict[str, Any]]) -> dict[str, Any]:
        parts = ("seconds", "data", "compute", "halo_exchange", "communication", "waiting")
        memory = {key: max(rank[key] for rank in ranks) for key in ("activation_mib", "peak_mib")}
        return {**{part: per_step(ranks, part) for part in parts}, **memory}

    one, two = summary(whole), summary(split)
    return {
        "one_rank": one,
        "two_ranks": two,
        "speedup": one["seconds"] / two["seconds"],
        "memory_ratio": two["activation_mib"] / one["activation_mib"],
        "loss_difference": max(abs(a - b) for a, b in zip(whole[0]["losses"], split[0]["losses"], strict=True)),
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
