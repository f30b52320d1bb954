"""`python -m benchmarks [ROW ...]` measures rows, records them in the results file and rewrites the docs from it."""

import argparse
import importlib
import json
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import page, workspace
from benchmarks.processes import usable_cores
from rankwise.files import write_json
from rankwise.runtime.resources import has_native_bf16

ROWS = {
    **{name: (name, "run") for name in page.TABLE},
    **{f"dice_{side}": ("dice_curve", side) for side in page.CURVES},
}


def machine() -> dict[str, Any]:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "cpu": names[0].partition(":")[2].strip() if names else platform.machine(),
        "cores": len(usable_cores()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "native_bf16": has_native_bf16(torch.device("cpu")),
        "gpu": torch.cuda.get_device_name() if workspace.has_cuda() else None,
        "torch": version("torch"),
        "monai": version("monai"),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"left out, all of them: {', '.join(ROWS)}")
    parser.add_argument("--page-only", action="store_true", help="measure nothing")
    parser.add_argument("--docs", type=Path, default=workspace.ROOT / "docs", help="the folder of performance.md")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"There is no row {unknown[0]!r}. Choose among {', '.join(ROWS)}.")
    page.write(arguments.docs)  # fail now, and not after the first measurement
    (arguments.docs / page.RESULTS).parent.mkdir(exist_ok=True)
    rows = arguments.rows or [row for row in ROWS if row != "gpu" or workspace.has_cuda()]
    for row in () if arguments.page_only else rows:
        module, function = ROWS[row]
        began = time.monotonic()
        result = getattr(importlib.import_module(f"benchmarks.{module}"), function)()
        result = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
        print(f"{row} ({time.monotonic() - began:.0f} s): {json.dumps(result)}", flush=True)
        recorded = {"date": time.strftime("%Y-%m-%d"), "machine": machine(), "result": result}
        write_json(arguments.docs / page.RESULTS, {**page.read_results(arguments.docs), row: recorded})
        page.write(arguments.docs)


if __name__ == "__main__":
    main()
