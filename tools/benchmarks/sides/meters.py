"""Measuring in the same way on every side. Linux only."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np

WARM_UP_STEPS = 2
REHEARSAL = "RANKWISE_CUDA_REHEARSAL"


def begin_on_card(traces: bool = False) -> bool:
    """Whether this is a rehearsal. That generates no code for the CPU, and runs eagerly unless it `traces`."""
    import torch

    if rehearsal := bool(os.environ.get(REHEARSAL)):
        torch.compiler.set_stance("default" if traces else "force_eager", force_backend="aot_eager" if traces else None)
    return rehearsal


def settled_time() -> float:
    """The time at which the card has done all that it was given."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def patches_per_second(take: Callable[[], object], patches: int, seconds: float) -> float:
    """A mean, since augmentation is slow only now and then. One call of `take` makes `patches`."""
    take()
    start = time.perf_counter()
    for calls in count(1):  # noqa: B007
        take()
        if time.perf_counter() - start >= seconds:
            break
    return calls * patches / (time.perf_counter() - start)


def training_rate(step_ends: Sequence[float], batch: int) -> float:
    """Patches a second, with all that happens between steps. Warm-up holds any compiling and autotuning."""
    ends = step_ends[WARM_UP_STEPS - 1 :]
    return batch * (len(ends) - 1) / (ends[-1] - ends[0])


def training_result(step_ends: Sequence[float], batch: int) -> dict[str, Any]:
    steps = [end - start for start, end in pairwise(step_ends[WARM_UP_STEPS - 1 :])]
    return {"patches_per_second": training_rate(step_ends, batch), "step_seconds": steps}


def _proc(file: str, field: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"\n{field}:")[1].split()[0])


def peak_mib() -> float:
    return _proc("status", "VmHWM") / 1024


def cold_reads(files: Iterable[Path], take: Callable[[], object], patches: int) -> dict[str, float]:
    """Drop the files' pages from memory, and then count what the disk delivers for each call of `take`."""
    for file in files:
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)
    before, start = _proc("io", "read_bytes"), time.perf_counter()
    for _ in range(patches):
        take()
    seconds, read = time.perf_counter() - start, _proc("io", "read_bytes") - before
    if not read:
        raise RuntimeError("Nothing was read from a disk. Put RANKWISE_BENCH_DIR on a local one.")
    return {"patches_per_second": patches / seconds, "bytes_read": read / patches}


def data_mib() -> float:
    """This process's proportional share (PSS) of anonymous and shared memory and of mapped cases."""
    kib, is_case = _proc("smaps_rollup", "Pss_Anon") + _proc("smaps_rollup", "Pss_Shmem"), False
    for words in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not words[0].endswith(":"):
            is_case = words[-1].endswith(".case")
        elif is_case and words[0] == "Pss:":
            kib += int(words[1])
    return kib / 1024


def timed_schedule(started: float, budget: float, points: int, snapshot: Callable[[], Any], kept: list) -> Iterator:
    """Yield each step's share of the initial learning rate: a polynomial decay that ends with the time `budget`.

    `kept` gets (seconds since `started`, steps, `snapshot()`) at `points` even intervals, to be scored off the clock.
    """
    first, end = time.time(), started + budget
    for steps in count():
        done = (time.time() - first) / max(end - first, 1e-9)
        if done * points >= len(kept) + 1:
            kept.append((time.time() - started, steps, snapshot()))
        if done >= 1:
            return
        yield (1 - done) ** 0.9


def mean_dice(pairs: Iterable[tuple[np.ndarray, np.ndarray]], classes: int) -> float:
    """The mean over cases and classes, of (prediction, truth) pairs in whose truth every class occurs."""
    masks = ((guess == value, truth == value) for guess, truth in pairs for value in range(1, classes))
    return float(np.mean([2 * int((a & b).sum()) / int(a.sum() + b.sum()) for a, b in masks]))
