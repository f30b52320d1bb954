"""What a rank has, as lines for a bug report. Nothing here needs a working GPU or another rank."""

import os
import platform
import shutil
import socket
import subprocess
from pathlib import Path

import ignite
import monai
import numpy
import psutil
import torch

import rankwise
from rankwise.core.ranks import resources, world
from rankwise.errors import UserError
from rankwise.files import size_text

SETTINGS = (
    *("CUDA_", "NCCL_", "TORCH_NCCL_", "GLOO_", "PYTORCH_", "MASTER_", "OMP_NUM_THREADS", "SLURM_JOB_ID"),
    *("SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_", "SLURM_GPUS", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)


def _disk(folder: Path) -> str:
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists()).resolve()
        usage = shutil.disk_usage(existing)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((mounts[path] for path in (existing, *existing.parents) if path in mounts), "an unknown file system")
    return f"{size_text(usage.free)} free of {size_text(usage.total)}, on {kind}"


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "none found (no nvidia-smi)"
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    done = subprocess.run(query, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return "; ".join(dict.fromkeys(filter(None, done.stdout.splitlines()))) or f"nvidia-smi gave {done.returncode}"


def _torch_build() -> str:
    if not torch.backends.cuda.is_built():
        return f"{torch.__version__}, a CPU build"
    parts = [torch.__version__, f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"]
    if torch.distributed.is_nccl_available():
        parts.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    return ", ".join([*parts, *filter(None, [" ".join(torch.cuda.get_arch_list())])])


def _device(option: str) -> str:
    try:
        device = resources.choose_device(option)
        if device.type != "cuda":
            return f"{device} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
        card = torch.cuda.get_device_properties(device)
    except (UserError, RuntimeError, AssertionError) as error:  # the check of the devices gives the remedy
        return f"{option} is unusable: {str(error).strip().splitlines()[0]}"
    seen, memory = f"{torch.cuda.device_count()} visible", size_text(card.total_memory)
    return f"{device} ({seen}): {card.name}, sm_{card.major}{card.minor}, {memory}, GPU-{card.uuid}"


def describe_rank(device: str, cache_dir: Path) -> str:
    me, quota, memory = world.current(), resources.cpu_quota(), psutil.virtual_memory().total
    packages = ", ".join(f"{package.__name__} {package.__version__}" for package in (monai, ignite, numpy))
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(SETTINGS)]
    rows = {
        "host": f"{socket.gethostname()}, {platform.platform()}",
        "device": _device(device),
        "driver": _driver(),
        "torch": _torch_build(),
        "software": f"rankwise {rankwise.__version__}, Python {platform.python_version()}, {packages}",
        "cores": f"{len(resources.affinity())} of {os.cpu_count()}" + (f", quota {quota:g}" if quota < 1e9 else ""),
        "memory": f"{size_text(resources.available_memory_bytes())} available of {size_text(memory)}",
        "/dev/shm": _disk(Path("/dev/shm")),
        "cache": f"{cache_dir}: {_disk(cache_dir)}",
        "settings": " ".join(settings) or "none",
    }
    launcher = f", started by {me.launcher}" if me.launcher else ""
    return "\n".join([f"Rank {me.rank} of {me.size}{launcher}", *(f"  {name:<10}{row}" for name, row in rows.items())])
