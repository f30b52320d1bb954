"""Dividing this machine's GPUs and cores into slots that share nothing."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.wording import counted


@dataclass(frozen=True)
class Machine:
    """`gpus` are as CUDA_VISIBLE_DEVICES names them. `quota` is a container's limit, in cores."""

    gpus: Sequence[str]
    cores: Sequence[int]
    quota: float = float("inf")

    @property
    def devices(self) -> int:
        """Without GPUs, each core counts as one."""
        return len(self.gpus) or max(int(min(len(self.cores), self.quota)), 1)


@dataclass(frozen=True)
class Slot:
    """`threads` limits each rank, where a quota allows less than the slot's cores could do."""

    gpus: Sequence[str]
    cores: Sequence[int]
    ranks: int
    threads: int | None = None

    def environment(self) -> dict[str, str]:
        limit = {"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}
        return {**({"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}), **limit}

    def __str__(self) -> str:
        gpus = f"GPU {','.join(self.gpus)}, " if self.gpus else ""
        return f"{gpus}cores {_ranges(self.cores)}, {counted(self.ranks, 'rank')}"


def _ranges(numbers: Sequence[int]) -> str:
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    stops = sorted(n for n in numbers if n + 1 not in numbers)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True))


def _place(core: int) -> tuple[int, ...]:
    """Sorting by this keeps a socket's cores together, and the hyperthreads of one core in one slot."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    with suppress(OSError, ValueError):
        return (*(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), core)
    return (0, core, core)


def this_machine(device: Any = "auto") -> Machine:
    import torch

    from rankwise.core.ranks import resources

    if ":" in str(device):
        raise UserError(f"Each job gets GPUs of its own, so device cannot be {device}. Use CUDA_VISIBLE_DEVICES.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = map(str, range(torch.cuda.device_count())) if visible is None else map(str.strip, visible.split(","))
    gpus = [name for name in names if name not in ("", "-1", "NoDevFiles") and device != "cpu"]
    return Machine(gpus, sorted(resources.affinity(), key=_place), resources.cpu_quota())


def divide(machine: Machine, count: int, ranks: int | None = None) -> list[Slot]:
    """`count` equal slots. A slot has a rank for each of its GPUs, or one rank on the CPU, unless `ranks` says."""
    gpus, cores = machine.gpus, machine.cores
    ranks = ranks or max(len(gpus) // count, 1)
    if gpus and count * ranks > len(gpus):
        raise UserError(
            f"For {counted(count, 'slot')} of {counted(ranks, 'rank')} you need {count * ranks} GPUs, but there "
            f"{'is' if len(gpus) == 1 else 'are'} {len(gpus)}. Lower --slots or --nproc."
        )
    each = max(len(cores) // count, 1)
    threads = max(int(machine.quota / count / ranks), 1) if machine.quota < len(cores) else None
    return [
        Slot(gpus[at * ranks : (at + 1) * ranks], sorted(cores[at * each % len(cores) :][:each]), ranks, threads)
        for at in range(count)
    ]
