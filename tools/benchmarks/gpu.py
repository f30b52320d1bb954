"""DynUNet and Swin UNETR on one GPU, with mixed precision on every side: `python -m benchmarks.gpu`."""

import json
from typing import Any

from benchmarks import dynunet_training, swin_step, workspace


def run() -> dict[str, Any]:
    if not workspace.has_cuda():
        raise SystemExit("This benchmark needs a GPU that torch can use.")
    return {"dynunet": dynunet_training.run(), "swin": swin_step.run()}


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
