"""`rankwise scale`: measuring which use of this machine finishes sooner."""

import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.core.handlers.records import read_records
from rankwise.errors import UserError
from rankwise.segmentation.report.run import WARM_UP_STEPS, Run, samples_per_second
from rankwise.segmentation.training.advice import as_flags, can_split, ways_to_occupy
from rankwise.segmentation.training.batch_scale import LARGEST_SHOWN
from rankwise.wording import counted
from rankwise_tools import catalogue
from rankwise_tools.arguments import count
from rankwise_tools.running.jobs import finish, last_words, start
from rankwise_tools.running.launch import bundle_command
from rankwise_tools.running.slots import Machine, Slot, divide, this_machine
from rankwise_tools.terminal import as_text

# Each rank of a CPU job holds a whole network, so many would fill the memory.
MOST_CPU_RANKS = 4
# Jobs are stopped when they have been measured, and must not end or validate before.
ENDLESS = {"steps_per_epoch": 10**6}


@dataclass
class Result:
    """`jobs` run at once, each with `ranks` on `devices` parts of the machine. The speed is the slowest job's."""

    jobs: int
    ranks: int
    devices: int
    samples_per_second: float = 0.0
    global_batch_size: int = 0
    bound: str = ""
    options: dict[str, int] = field(default_factory=dict)  # that put more ranks to work

    def time_for(self, runs: int) -> float:
        return math.ceil(runs / self.jobs) / self.samples_per_second


def layouts(devices: int, on_gpus: bool) -> list[Result]:
    """One job on 1, 2, ... devices, then all devices filled with jobs. On the CPU, also one rank with all threads."""
    sizes = [size for size in range(1, devices + 1) if size <= 4 or devices % size == 0]
    threaded = [] if on_gpus or devices == 1 else [Result(1, 1, devices)]
    together = [Result(devices // size, size, size) for size in sizes if devices // size > 1]
    return [*(Result(1, size, size) for size in sizes), *threaded, *together]


def ways(devices: int, batch: int, may_split: bool) -> list[Result]:
    """One job on all devices, with a larger batch and with split patches. Both are tried even if no rank idles."""
    found = ways_to_occupy(devices, min(batch, devices - 1), may_split) if devices > 1 else []
    return [Result(1, devices, devices, options=options) for options in found]


def slots_for(layout: Result, machine: Machine, devices: int) -> list[Slot]:
    """Every layout has the same cores for each device."""
    used = len(machine.cores) // devices * layout.devices * layout.jobs
    part = Machine(
        machine.gpus, machine.cores[:used] or machine.cores, machine.quota * layout.devices * layout.jobs / devices
    )
    return divide(part, layout.jobs, layout.ranks)


def watch(folders: Sequence[Path], steps: int, check: Callable[[], None]) -> list[float]:
    """Each run's samples a second, over at least `steps` steps during which all of them were training."""

    def wait_for(counts: Sequence[int]) -> list[list[Any]]:
        while True:
            records = [read_records(folder) for folder in folders]
            if all(len(own) >= wanted for own, wanted in zip(records, counts, strict=True)):
                return records
            check()
            time.sleep(0.25)

    firsts = [len(own) + 1 for own in wait_for([WARM_UP_STEPS] * len(folders))]  # a step is under way
    records = wait_for([first + steps for first in firsts])
    return [samples_per_second(own[first:]) or 0.0 for own, first in zip(records, firsts, strict=True)]


def _measure(result: Result, places: list[Slot], configs: list[str], overrides: dict[str, Any], steps: int) -> Run:
    processes: list[subprocess.Popen] = []
    with tempfile.TemporaryDirectory(prefix="rankwise-scale-") as temporary:
        folders = [Path(temporary, str(at)) for at in range(len(places))]

        def check() -> None:
            for process, folder in zip(processes, folders, strict=True):
                if process.poll() is not None:
                    raise UserError(f"A job on {places[0]} ended early: {last_words(folder.with_suffix('.log'))}")

        try:
            for slot, folder in zip(places, folders, strict=True):
                command = bundle_command(configs, {**overrides, **result.options, **ENDLESS, "output_dir": folder})
                processes.append(start(command, slot, folder.with_suffix(".log")))
            result.samples_per_second = min(watch(folders, steps, check))
        finally:
            finish(processes)
        run = Run(folders[0])
    result.global_batch_size, result.bound = run.batch or 0, run.diagnosis.get("bound", "")
    return run


def table(results: Sequence[Result]) -> str:
    rows = []
    for result in results:
        total = result.jobs * result.samples_per_second
        speed_up = total / results[0].samples_per_second
        figures = [f"{result.global_batch_size / result.samples_per_second:.3g}", f"{total:.4g}", f"{speed_up:.2f}"]
        efficiency = f"{speed_up / result.jobs / result.devices:.0%}"
        rows.append(
            [result.jobs, result.ranks, result.devices, *figures, efficiency, result.bound, as_flags(result.options)]
        )
    head = ["jobs", "ranks each", "devices each", "step, s", "samples/s in all", "speed-up", "efficiency", "bound"]
    return as_text([*head, "with"], rows)


def advice(results: Sequence[Result], runs: int, tried: Sequence[Result] = ()) -> list[str]:
    alone = min((result for result in results if result.jobs == 1), key=lambda result: result.time_for(1))
    many = min((result for result in results if result.jobs <= runs), key=lambda result: result.time_for(runs))
    gain = f", {alone.time_for(runs) / many.time_for(runs):.2f} times as fast as one by one" if many.jobs > 1 else ""
    lines = [
        f"One run finishes soonest with `rankwise launch --nproc {alone.ranks}`.",
        f"{counted(runs, 'run finishes', 'runs finish')} soonest with "
        f"`rankwise folds --slots {many.jobs} --nproc {many.ranks}`{gain}.",
    ]
    if max(result.ranks for result in results) > alone.global_batch_size:
        lines.append(f"Without an option, ranks beyond the global batch of {alone.global_batch_size} sat out.")
    for way in sorted(tried, key=lambda result: result.time_for(1)):
        lines.append(
            f"With `--nproc {way.ranks} {as_flags(way.options)}`, one run is "
            f"{alone.time_for(1) / way.time_for(1):.2f} times as fast as that one, and {runs} in a row are "
            f"{many.time_for(runs) / way.time_for(runs):.2f} times as fast as those."
        )
        if way.options.get("batch_scale", 1) > LARGEST_SHOWN:
            lines[-1] += f" batch_scale is shown to keep the Dice only up to {LARGEST_SHOWN}."
    return lines


def scale(
    bundle: Any,
    *,
    nproc: Any = None,
    steps: Any = 20,
    runs: Any = 5,
    output_dir: Any = None,
    quick: Any = False,
    overlay: Any = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Measure which use of this machine finishes sooner.

    It times a few steps on each number of ranks, as concurrent jobs, and with batch_scale and ranks_per_patch.

    Args:
        bundle: a bundle's name or folder.
        nproc: the most ranks; left out, the number of GPUs, or on the CPU that of cores, up to 4.
        steps: how many steps to measure, after the warm-up.
        runs: how many runs you have to do, such as the folds of a cross-validation.
        output_dir: a folder for scale.json. The runs themselves are temporary.
        quick: add the bundle's quick.json.
        overlay: a config file of your own, to add last.
    """
    steps, runs = count("steps", steps), count("runs", runs)
    catalogue.config_files(bundle, "train", quick, overlay)
    if own := [name for name in ("batch_scale", "ranks_per_patch") if name in overrides]:
        raise UserError(f"scale chooses {own[0]} itself, and measures it. Leave it out.")
    machine = this_machine(overrides.get("device", "auto"))
    most = machine.devices if machine.gpus else min(machine.devices, MOST_CPU_RANKS)
    devices = most if nproc is None else count("nproc", nproc)
    if devices > machine.devices:
        kind = "GPUs" if machine.gpus else "cores"
        raise UserError(f"--nproc is {devices}, but there are {machine.devices} {kind}. Lower it.")
    path = output_dir and _output_file(Path(str(output_dir)).expanduser())

    def measure(result: Result) -> Run:
        places, flags = slots_for(result, machine, devices), as_flags(result.options)
        jobs = " beside ".join(f"a job on {slot}" for slot in places)
        print(f"Measuring {jobs} with {flags}." if flags else f"Measuring {jobs}.", flush=True)
        configs = catalogue.config_files(bundle, "train", quick, overlay, result.ranks)
        return _measure(result, places, configs, overrides, steps)

    results, tried = layouts(devices, bool(machine.gpus)), []
    for result in results:
        plan = measure(result).plan
    for way in ways(devices, plan["global_batch_size"], can_split(plan["bundle"])):
        try:
            measure(way)
            tried.append(way)
        except UserError as error:  # as for a network that cannot be split; the rest is still worth having
            print(f"Left out {as_flags(way.options)}. {error}", flush=True)
    sentences = advice(results, runs, tried)
    print("", table([*results, *tried]), "", *sentences, sep="\n")
    figures = {"results": [*map(asdict, results)], "with_options": [*map(asdict, tried)], "advice": sentences}
    if path:
        owned.write_json(path, figures)
        print(f"The figures are in {path}.")
    return figures


def _output_file(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}. Choose another.") from None
    return folder / "scale.json"
