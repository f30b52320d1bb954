"""The time and memory of a network's bare training step, on one thread or one GPU.

Peak memory is what the network, its optimiser and the steps add to a process that has finished its imports: resident
memory on the CPU, allocated memory on CUDA. The CPU works in fp32 and CUDA in mixed precision.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(
    build: Callable[[], Any], shape: Sequence[int], classes: int, tuned: bool, warm_up: int = 2, timed: int = 5
) -> tuple[float, float]:
    """The median seconds of a step on a batch of `shape`, and the peak MiB. `tuned` adds our kernels and allocator."""
    import psutil
    import torch

    from rankwise.core.ranks.allocator import tune_process
    from rankwise.extras.kernels.accelerate import accelerate
    from rankwise.segmentation.networks.heads import heads_of

    torch.set_num_threads(1)
    torch.manual_seed(0)
    cuda = torch.cuda.is_available()
    torch.backends.cudnn.benchmark = cuda
    device, clock = (torch.device("cuda"), time.perf_counter) if cuda else (torch.device("cpu"), time.process_time)
    idle_bytes = psutil.Process().memory_info().rss

    network = build().to(device)
    if tuned:
        tune_process()
        accelerate(network, device)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=cuda)
    image = torch.randn(*shape, device=device)
    label = torch.randint(classes, (shape[0], *shape[2:]), device=device)

    seconds = []
    for step in range(warm_up + timed):
        if cuda and step == warm_up:
            torch.cuda.reset_peak_memory_stats()  # Forget the workspaces that cuDNN tried out.
        start = clock()
        optimizer.zero_grad()
        with torch.autocast(device.type, enabled=cuda):
            loss = torch.nn.functional.cross_entropy(heads_of(network, network(image))[0], label)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if cuda:
            torch.cuda.synchronize()
        seconds.append(clock() - start)
    peak_bytes = torch.cuda.max_memory_allocated() if cuda else _peak_resident_bytes() - idle_bytes
    return statistics.median(seconds[warm_up:]), peak_bytes / 2**20


def _peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` starts from the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
