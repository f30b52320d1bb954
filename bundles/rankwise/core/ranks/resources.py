"""The cores, memory, device and precision that this rank may really use."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from rankwise.core.ranks import world
from rankwise.errors import UserError
from rankwise.wording import counted

CGROUPS = Path("/sys/fs/cgroup")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# More loader workers than this cost memory and feed no GPU faster.
MOST_WORKERS = 12

device_in_use: torch.device | None = None  # set by the job, and inherited by its workers


def _cgroup_folders(controller: str) -> list[Path]:
    """Our cgroup and its ancestors, in versions 1 and 2: a limit on any of them binds us."""
    folders = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [CGROUPS / controllers / part for part in (own, *own.parents)]
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in some cgroup files, or none if a file is absent or sets no limit."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


def cpu_quota() -> float:
    quotas = [float("inf")]
    for folder in _cgroup_folders("cpu"):
        limit = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if limit and limit[0] > 0:
            quotas.append(limit[0] / limit[1])
    return min(quotas)


def affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def available_memory_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return min(limits)


class Share(NamedTuple):
    """This rank's part of its host."""

    cores: int
    ranks_on_host: int


def share(competes: bool = True) -> Share:
    """Divide the usable cores among the ranks that compete for them. All ranks must ask."""
    host, mine = socket.gethostname(), set(affinity())
    neighbours = [
        set(cores) for other, cores in world.gather((host, sorted(mine) if competes else [])) if other == host
    ]
    rivals = sum(bool(mine & cores) for cores in neighbours) if competes else len(mine)
    return Share(max(1, int(min(len(mine), cpu_quota()) // rivals)), len(neighbours))


def divide_cores(cores: int, device: torch.device, num_workers: int | str) -> tuple[int, int]:
    """Return (torch threads, loader workers) for one rank."""
    on_gpu = device.type == "cuda"
    # On a CPU the network dwarfs the loader, so a core is worth more as a thread.
    automatic = min(max(cores - 1, 1), MOST_WORKERS) if on_gpu else cores // 8
    workers = automatic if num_workers == "auto" else int(num_workers)
    threads = max(1, cores - (workers if on_gpu else min(workers, automatic)))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    set_by_torchrun = asked == "1" and world.current().launcher == "torchrun"
    if asked.isdigit() and int(asked) > 0 and not set_by_torchrun:
        threads = min(threads, int(asked))
    return threads, workers


def _gpus_given() -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return None if visible.strip() in ("", "-1", "NoDevFiles") else f"CUDA_VISIBLE_DEVICES={visible}"
    for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        if os.environ.get(name):
            return f"{name}={os.environ[name]}"
    return next((str(node) for node in Path("/dev").glob("nvidia[0-9]*") if os.access(node, os.R_OK)), None)


def wants_cuda(device: str | torch.device) -> bool:
    return torch.cuda.is_available() if device == "auto" else torch.device(device).type == "cuda"


def unusable(given: str, cause: str) -> UserError:
    return UserError(
        f"This job was given GPUs ({given}), but torch {torch.__version__} cannot use them: {cause}. "
        "Install a torch build that suits the driver and the card, or pass --device cpu to run on the CPU."
    )


def refuse_unusable_gpus(device: str | torch.device) -> None:
    given = _gpus_given() if device == "auto" else f"device={device}" if wants_cuda(device) else None
    if given and not torch.cuda.is_available():
        cause = "it is a CPU build"
        if torch.backends.cuda.is_built():
            cause = f"it is built for CUDA {torch.version.cuda}, and finds no GPU"
            try:
                torch.cuda.init()  # `is_available` keeps the reason to itself
            except RuntimeError as error:
                cause += f" ({str(error).strip().splitlines()[0]})"
        raise unusable(given, cause)


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """This rank's device."""
    if not wants_cuda(device):
        return torch.device("cpu" if device == "auto" else device)
    if device != "auto" and torch.device(device).index is not None:
        return torch.device(device)
    me, count = world.current(), torch.cuda.device_count()
    if count == 1:
        return torch.device("cuda", 0)  # the node's only GPU, or under --gpus-per-task the rank's own
    if 0 < count <= me.local_rank:
        raise UserError(
            f"{me.local_size} ranks were started on a node with {counted(count, 'GPU')}. Start at most {count}."
        )
    return torch.device("cuda", me.local_rank)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def native_precisions(device: torch.device) -> list[str]:
    """The fastest first."""
    fast_half = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return [name for name, has in (("bf16", has_native_bf16(device)), ("fp16", fast_half), ("fp32", True)) if has]


def choose_precision(precision: str, device: torch.device) -> str:
    """Resolve `auto` to the fastest precision that every rank's device has natively. All ranks must ask."""
    if precision != "auto":
        return precision
    first, *others = world.gather(native_precisions(device))
    return str(next(name for name in first if all(name in other for other in others)))
