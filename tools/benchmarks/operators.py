"""Where a window's forward pass spends its time on one core, and how near its convolutions come to the core's peak:
`python -m benchmarks.operators`. The network and window are those of the `inference` row's small volumes.
"""

import json
import time
from collections import Counter
from typing import Any

import torch
from monai.networks.nets import DynUNet
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from benchmarks import workspace
from rankwise.core.ranks.allocator import tune_process
from rankwise.extras.kernels.accelerate import accelerate

PASSES = 10
MATRIX_SIDE = 1024
CONVOLUTION = "aten::mkldnn_convolution"


def _gflop(network: torch.nn.Module, window: torch.Tensor) -> float:
    """Of what oneDNN convolves."""

    def direct(x: Any, weight: Any, *_: Any, out_shape: Any) -> int:
        return conv_flop_count(x, weight, out_shape)

    aten = torch.ops.aten
    with FlopCounterMode(display=False, custom_mapping={aten.mkldnn_convolution: direct}) as counter:
        network(window)
    counts = counter.get_flop_counts()["Global"]
    return (counts.get(aten.convolution, 0) + counts.get(aten.mkldnn_convolution, 0)) / 1e9


@torch.no_grad()
def run() -> dict[str, Any]:
    torch.set_num_threads(1)
    tune_process()
    task = workspace.organs()
    stages, window = len(task["filters"]), torch.randn(1, task["channels"], *task["patch"])
    layers = [3] * stages, [1] + [2] * (stages - 1), [2] * (stages - 1)
    network = DynUNet(3, task["channels"], task["classes"], *layers, filters=task["filters"]).eval()
    accelerate(network, torch.device("cpu"))
    gflop, matrix = _gflop(network, window), torch.randn(MATRIX_SIDE, MATRIX_SIDE)
    seconds: Counter[str] = Counter()
    matrix_seconds = 0.0
    for _ in range(PASSES):
        with profile() as profiler:
            network(window)
        seconds.update({event.key: event.self_cpu_time_total / 1e6 for event in profiler.key_averages()})
        began = time.perf_counter()
        matrix @ matrix
        matrix_seconds += time.perf_counter() - began
    return {
        "shares": {name: round(value / seconds.total(), 3) for name, value in seconds.most_common(8)},
        "convolution_gflop": gflop,
        "convolution_gflop_per_second": gflop * PASSES / seconds[CONVOLUTION],
        "matrix_product_gflop_per_second": 2 * MATRIX_SIDE**3 / 1e9 * PASSES / matrix_seconds,
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=4))
