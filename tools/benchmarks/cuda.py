"""What `make cuda` runs: the doctor, the tests marked `cuda` and the GPU benchmark, within a time budget.

First the checks run side by side, while each side of the benchmark compiles into torch's cache. Then each side is
timed with the machine to itself.

The tests compare each precision, compiled and resumed runs, and predictions, with the CPU's or each other. Stock MONAI
has its data cached on the card, mixed precision and a fused optimiser, and its best layout counts, compiled or not. A
part that fails or runs out of time does not stop the others, but fails the command; a missed target does not. With
`wheels/`, the Python needs only pip, torch, numpy, scipy, matplotlib, pillow and tensorboard.
"""

import argparse
import json
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import gpu, page, processes, workspace
from benchmarks.parts import GRACE_SECONDS, Parts
from benchmarks.sides.meters import REHEARSAL

FIRST_PHASE_SHARE = 0.55
CORES_FOR_A_PART = 2
# An estimate for one side at the published size, with cuDNN's trial workspaces.
CARD_BYTES_FOR_A_SIDE = 15 * 2**30


def checks(rehearse: bool) -> dict[str, list[str]]:
    """A part for each class of `test_cuda.py`, and one for the marked tests of other files."""
    tests = workspace.ROOT / "tests"
    pytest = [sys.executable, "-m", "pytest", "-m", "cuda", "-v", "-rs", "-p", "pytest_timeout", "-pno:cacheprovider"]
    pytest += ["--timeout=0", "--tb=short", "--durations=0"]
    own = tests / "core/engine/test_cuda.py"
    parts = {
        f"tests {name}": [*pytest, f"{own}::Test{name}"]
        for name in re.findall(r"^class Test(\w+)", own.read_text(), re.M)
    }
    # Collecting every file would need every optional package.
    others = [str(file) for file in sorted(tests.rglob("test_*.py")) if file != own and "mark.cuda" in file.read_text()]
    doctor = [sys.executable, "-m", "rankwise_tools", "doctor", "--device", "cpu" if rehearse else "cuda:0"]
    doctor += ["--timeout", "200"]  # the machine is busy
    return {
        **parts,
        "tests of other files": [*pytest, *others],
        "doctor": doctor,
        "doctor with two ranks": [*doctor, "--nproc", "2", "--backend", "gloo", "--compile", "false"],
    }


def _call(parts: Parts, name: str, deadline: float, side: str, function: str, **arguments: Any) -> dict[str, Any]:
    result = parts.scratch / f"{name}.json"
    command = processes.command(side, function, arguments, processes.usable_cores(), result)
    return parts.run(name, command, deadline, result)


def _check_and_compile(parts: Parts, wanted: str, rehearse: bool, card_bytes: int, deadline: float) -> dict[str, Any]:
    """Returns the benchmark's tasks."""
    lanes = max(1, len(processes.usable_cores()) // CORES_FOR_A_PART)
    sides = max(1, min(lanes, card_bytes // CARD_BYTES_FOR_A_SIDE))
    with ThreadPoolExecutor(lanes) as checking, ThreadPoolExecutor(sides) as compiling:
        chosen = {name: command for name, command in checks(rehearse).items() if re.search(wanted, name)}
        running = [checking.submit(parts.run, name, command, deadline) for name, command in chosen.items()]
        tasks = {}
        for network in reversed(gpu.NETWORKS):  # Swin UNETR compiles longest
            if not re.search(wanted, network):
                continue
            made = _call(parts, f"{network} phantoms", deadline, "data", "task", network=network, small=rehearse)
            if made["outcome"] != "passed":
                continue
            task = tasks[network] = made["result"]
            for channels_last in (True,) if rehearse else (True, False):
                for who, side, more in (("rankwise", "ours", {"scratch": parts.scratch}), ("MONAI", "stock", {})):
                    name = f"{network} compiled by {who}{', channels-last' * channels_last}"
                    part = (parts, name, deadline, side, "compile_ahead")
                    arguments: dict[str, Any] = {"task": task, "channels_last": channels_last, **more}
                    running.append(compiling.submit(_call, *part, **arguments))
        for future in running:
            future.result()
    return tasks


def _time(parts: Parts, tasks: dict[str, Any], deadline: float) -> dict[str, Any]:
    """Returns the comparisons of which both sides ended."""
    comparisons, left = {}, 2 * len(tasks)
    for network in sorted(tasks):
        records = []
        for who, side, function, more in (
            ("rankwise", "ours", "long_run", {"scratch": parts.scratch}),
            ("MONAI", "stock", "best_settings", {}),
        ):
            # Half as much again as an even share, so that one slow side cannot starve the others.
            limit = time.monotonic() + (deadline - time.monotonic()) * min(1, 1.5 / left)
            records.append(
                _call(parts, f"{network} timed in {who}", limit, side, function, task=tasks[network], **more)
            )
            left -= 1
        if all(record["outcome"] == "passed" for record in records):
            comparisons[network] = gpu.compare(*(record["result"] for record in records))
            parts.note(gpu=comparisons)
    return comparisons


def _report(parts: Parts, comparisons: dict[str, Any], rehearse: bool) -> None:
    print("\nA rehearsal's figures say nothing of a GPU." if rehearse else "")
    for network, comparison in comparisons.items():
        for line in page.gpu_lines(network, comparison):
            print(line.text())
    unfinished = [name for name, record in parts.results["parts"].items() if record["outcome"] != "passed"]
    print(f"\nResults and the parts' output are in {parts.folder}.")
    if unfinished:
        raise SystemExit(f"These did not pass: {'; '.join(unfinished)}. `--only` and `--minutes` help to repeat them.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="the same parts on the CPU, at small sizes")
    parser.add_argument("--minutes", type=float, help="the budget; left out, 20, or 60 for a rehearsal")
    parser.add_argument("--only", default="", metavar="REGEX", help="chooses among the checks, dynunet and swin")
    parser.add_argument("--output_dir", type=Path, default=workspace.ROOT / "runs" / "cuda")
    arguments = parser.parse_args()
    rehearse, wanted = arguments.rehearse, arguments.only
    if not any(re.search(wanted, name) for name in (*checks(rehearse), *gpu.NETWORKS)):
        parser.error(f"--only matches none of: {'; '.join([*checks(rehearse), *gpu.NETWORKS])}")
    began = time.monotonic() - (time.time() - psutil.Process().create_time())
    budget = 60 * (arguments.minutes or (60 if rehearse else 20)) - GRACE_SECONDS
    # A machine's own pytest plug-ins are none of our business.
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    os.environ |= {REHEARSAL: "1", "CUDA_VISIBLE_DEVICES": ""} if rehearse else {REHEARSAL: ""}
    if not (rehearse or workspace.has_cuda()):
        raise SystemExit("make cuda needs a GPU that torch can use. `make cuda-rehearsal` runs its parts on the CPU.")
    with workspace.scratch() as scratch:
        parts, machine = Parts(arguments.output_dir, scratch), workspace.machine()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: parts.cancelled.set())
        parts.note(date=time.strftime("%Y-%m-%d"), rehearsal=rehearse, machine=machine)
        print(json.dumps(machine), flush=True)
        share = FIRST_PHASE_SHARE if any(re.search(wanted, network) for network in gpu.NETWORKS) else 1
        tasks = _check_and_compile(parts, wanted, rehearse, machine["gpu_bytes"], began + share * budget)
        comparisons = _time(parts, tasks, began + budget)
    if not rehearse and comparisons.keys() == gpu.NETWORKS.keys():
        page.record(workspace.ROOT / "docs", "gpu", comparisons, machine)
    _report(parts, comparisons, rehearse)


if __name__ == "__main__":
    main()
