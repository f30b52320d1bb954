"""Each preset's plan for abdominal CT, and a training step of its network: `python -m benchmarks.presets [NAME ...]`.

On CUDA, or with --full, a step takes the planned batch. Otherwise it takes one patch of 64^3 voxels, or as many in one
slice, since a planned batch would take a core minutes and tens of GB. See `steps.py` for the method.
"""

import argparse
import json
from typing import Any

from benchmarks import steps

NAMES = ("default", "resenc_m", "resenc_l", "resenc_xl", "mednext", "2d", "swin", "v2")
# Like BTCV.
CASES, CLASSES, SHAPE, SPACING = 30, 14, [512, 512, 147], [0.76, 0.76, 3.0]


def _plan(name: str) -> Any:
    from rankwise import NnUNetRules, SwinRules
    from rankwise.bundle.options import read_options
    from rankwise.segmentation.data.data import Inspection
    from rankwise.segmentation.data.labels import Labels
    from rankwise.segmentation.data.survey import Record

    options = read_options(preset=None if name in ("default", "swin") else name)
    records = {str(index): Record(SHAPE, SHAPE, SPACING, [], True, 0, "") for index in range(CASES)}
    found = Inspection(records, [], ["image"], Labels.of_dataset({}, range(CLASSES)))
    if name in ("swin", "v2"):
        rules = SwinRules(options, name, "rankwise.SwinUNETR", "RAS", None, {"scheme": "none"}, [96] * 3, {})
        return rules.from_data(found)
    return NnUNetRules(options, name).from_data(found)


def _measure(name: str, full: bool, tuned: bool) -> dict[str, Any]:
    import torch

    from rankwise import build_network

    plan = _plan(name)
    parameters = sum(parameter.numel() for parameter in build_network(plan).parameters())
    if full or torch.cuda.is_available():
        shape, counts = [plan.global_batch_size, 1, *plan.patch_size], (2, 5)
    else:
        shape, counts = [1, 1, *([512, 512, 1] if name == "2d" else [64] * 3)], (1, 2)
    seconds, mib = steps.measure(lambda: build_network(plan), shape, CLASSES, tuned, *counts)
    planned = {"patch_size": plan.patch_size, "global_batch_size": plan.global_batch_size, "parameters": parameters}
    return {**planned, "measured_batch": shape, "step_seconds": round(seconds, 3), "peak_mib": round(mib)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.presets", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"left out, all of them: {', '.join(NAMES)}")
    parser.add_argument("--full", action="store_true", help="the planned batch, also on a CPU")
    parser.add_argument("--stock-kernels", action="store_true", help="without the tuned CPU kernels")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"There is no preset {unknown[0]!r}. Choose among {', '.join(NAMES)}.")
    for name in arguments.names or NAMES:
        result = steps.in_fresh_process(_measure, name, arguments.full, not arguments.stock_kernels)
        print(f"{name}: {json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main()
