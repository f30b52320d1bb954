"""A Swin UNETR training step, ours against stock MONAI's: `python -m benchmarks.swin_step`.

On the CPU: feature size 12, one 64^3 patch, fp32, one thread. On CUDA: feature size 48, one 96^3 patch, mixed
precision on both sides. Peak memory is what the network, its optimiser and the steps add to a process that has
finished its imports: resident memory on the CPU, allocated memory on CUDA.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

WARM_UP_STEPS = 2
TIMED_STEPS = 5


def run() -> dict[str, float]:
    """Seconds a step and peak MiB of both sides. `speedup` is stock over ours; `memory_ratio` is ours over stock."""
    stock_seconds, stock_mib = _in_fresh_process(ours=False)
    seconds, mib = _in_fresh_process(ours=True)
    return {
        "stock_step_seconds": stock_seconds,
        "stock_peak_mib": stock_mib,
        "rankwise_step_seconds": seconds,
        "rankwise_peak_mib": mib,
        "speedup": stock_seconds / seconds,
        "memory_ratio": mib / stock_mib,
    }


def _in_fresh_process(ours: bool) -> tuple[float, float]:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, ours).result()


def _measure(ours: bool) -> tuple[float, float]:
    import monai
    import psutil
    import torch

    from rankwise.kernels.accelerate import accelerate
    from rankwise.networks.swin import SwinUNETR
    from rankwise.runtime.allocator import tune_process

    torch.set_num_threads(1)
    torch.manual_seed(0)
    cuda = torch.cuda.is_available()
    torch.backends.cudnn.benchmark = cuda
    device = torch.device("cuda" if cuda else "cpu")
    feature_size, side, classes = (48, 96, 14) if cuda else (12, 64, 3)
    idle_bytes = psutil.Process().memory_info().rss

    network = (SwinUNETR if ours else monai.networks.nets.SwinUNETR)(1, classes, feature_size=feature_size).to(device)
    if ours:
        tune_process()
        accelerate(network, device)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=cuda)
    image = torch.randn(1, 1, side, side, side, device=device)
    label = torch.randint(classes, (1, side, side, side), device=device)

    seconds = []
    for step in range(WARM_UP_STEPS + TIMED_STEPS):
        if cuda and step == WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()  # Forget the workspaces that cuDNN tried out.
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device.type, enabled=cuda):
            loss = torch.nn.functional.cross_entropy(network(image), label)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak_bytes = torch.cuda.max_memory_allocated() if cuda else _peak_resident_bytes() - idle_bytes
    return statistics.median(seconds[WARM_UP_STEPS:]), peak_bytes / 2**20


def _peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` starts from the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
