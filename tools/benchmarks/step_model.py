"""A model, not a measurement, of DynUNet's step on 8 to 64 GPUs: `python -m benchmarks.step_model`.

Work and bytes are counted in the real network, cut as a run would cut it. The speeds below are assumptions.
"""

import math
from collections.abc import Iterator

import torch
from monai.networks.nets import DynUNet

from rankwise.extras.split import slabs
from rankwise.extras.split.survey import Layer, survey

FLOPS = 100e12  # sustained by a card in mixed precision
NVLINK, NETWORK = 200e9, 25e9  # bytes a second, each way: between two cards of a node, and of one node to the others
LATENCY = 20e-6  # of each exchange among a patch's ranks
GPUS_PER_NODE, BATCH, PATCH = 8, 2, (4, 128, 128, 128)
# The number of GPUs, batch_scale and ranks_per_patch.
LAYOUTS = ((2, 1, 1), (8, 4, 1), (8, 1, 4), (16, 1, 8), (16, 4, 2), (32, 4, 4), (64, 4, 8))


def _exchanges(layers: list[Layer], cut: slabs.Slabs) -> Iterator[float]:
    """The bytes that an inner rank sends in each exchange of a forward pass. The backward pass repeats them."""
    for layer in layers:
        if cut.shares(layer) and any(layer.reach(cut.axis)):
            yield 2 * sum(layer.reach(cut.axis)) * layer.before.numel() / layer.before[cut.dim]
        elif cut.shares(layer) and isinstance(layer.module, torch.nn.InstanceNorm3d):
            yield 16 * layer.before[1]
        elif cut.cuts(layer.before) and not cut.shares(layer):
            yield 2 * 4 * layer.before.numel()  # a gathered map, as a sum in fp32


def rows() -> Iterator[str]:
    strides = [1, 2, 2, 2, 2, 2]
    network = DynUNet(3, PATCH[0], 4, [3] * 6, strides, strides[1:], [32, 64, 128, 256, 320, 320])
    layers, gradient_bytes = survey(network, PATCH)[0], 4 * sum(part.numel() for part in network.parameters())
    yield "| GPUs | `batch_scale` | `ranks_per_patch` | compute, ms | gradients, ms | halos, MB and ms | speed-up |"
    yield "| --- " * 7 + "|"
    first = 0.0
    for gpus, scale, shares in LAYOUTS:
        work, sent = float(sum(layer.work for layer in layers)), []
        if shares > 1:
            cut = slabs.choose(layers, shares)
            work, sent = cut.work(layers), 2 * list(_exchanges(layers, cut))
        compute, halos = 3 * 2 * work / FLOPS, sum(sent) / NVLINK + len(sent) * LATENCY  # backward is twice forward
        nodes = math.ceil(gpus / GPUS_PER_NODE)
        rings = ((min(gpus, GPUS_PER_NODE), NVLINK), (nodes, NETWORK))
        gradients = sum(2 * (members - 1) / members * gradient_bytes / speed for members, speed in rings)
        rate = BATCH * scale / (compute + gradients + halos)
        first = first or rate
        times = f"{1e3 * compute:.1f} | {1e3 * gradients:.1f} | {sum(sent) / 1e6:.0f}; {1e3 * halos:.1f}"
        yield f"| {gpus} | {scale} | {shares} | {times} | {rate / first:.1f} |"


if __name__ == "__main__":
    print(*rows(), sep="\n")
