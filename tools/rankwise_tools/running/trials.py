"""Small doses of what a run does. Each returns what it saw, or raises."""

import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np
import torch
import torch._inductor.config
from monai.networks.nets import DynUNet
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwise.core.cache.entries import Store
from rankwise.core.ranks import world
from rankwise.core.ranks.devices import autocast, send
from rankwise.core.ranks.workers import in_workers
from rankwise.errors import UserError
from rankwise.extras.kernels.accelerate import accelerate
from rankwise.segmentation.sampling.loaders import PREFETCH
from rankwise.wording import counted

# An image and a label of 128 cubed in fp32: a usual sample.
SAMPLE_SHAPE = (2, 128, 128, 128)


def all_reduce(group: object, device: torch.device) -> str:
    """Sum over `group`, check the result, and time it."""
    me, mebibytes, repeats = world.current(), 64 if device.type == "cuda" else 8, 3
    seconds = []
    for _ in range(1 + repeats):  # the first warms up
        values = torch.full((mebibytes * 2**18,), me.rank + 1.0, device=device)
        values[0].item()  # waits for the device
        began = time.perf_counter()
        world.sum_over(group, values)
        values[0].item()
        seconds.append(time.perf_counter() - began)
        if not bool((values == me.size * (me.size + 1) / 2).all()):
            remedy = world.NCCL_REMEDY if device.type == "cuda" else "Try other nodes."
            raise UserError(f"The sum over {me.size} ranks came out wrong. {remedy}")
    slowest = max(world.gather(min(seconds[1:])))
    return f"{mebibytes} MiB on {device.type} at {mebibytes * 2**20 / slowest / 1e9:.2f} GB/s"


def cache(store: Store) -> str:
    key, array = uuid.uuid4().hex, np.arange(2**18, dtype=np.float32)
    try:
        with store.building(key):
            store.write(key, None, [array])
        entry = Store(store.cache_dir).read(key)
        if entry is None or not np.array_equal(entry[1][0], array):
            raise UserError(f"The cache {store.cache_dir} does not give back what was written. Set cache_dir.")
    except OSError as error:
        raise UserError(f"The cache {store.cache_dir} does not work: {error}. Free space, or set cache_dir.") from None
    finally:
        with suppress(OSError):
            store.path(key).unlink()
    return "wrote an entry and mapped it"


def _sample(index: int) -> torch.Tensor:
    return torch.full(SAMPLE_SHAPE, float(index)).share_memory_()


def loader(workers: int, device: torch.device) -> str:
    """Hold as many samples at once as these workers would make ahead."""
    wanted = range(PREFETCH * workers)
    with closing(in_workers(_sample, wanted, workers, PREFETCH, pin_memory=device.type == "cuda")) as made:
        samples = list(made)
    if [send(sample, device).flatten()[-1].item() for sample in samples] != list(wanted):
        raise UserError("Samples changed on their way from the loader workers. Pass --num_workers 0.")
    return f"{len(samples)} samples of {samples[0].nbytes // 2**20} MiB from {counted(workers, 'worker')}"


def _weights(network: nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def _train(model: Callable, network: nn.Module, device: torch.device, precision: str) -> float:
    """One optimiser step on data that differs between ranks. Returns the sum of the new weights."""
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device.type, init_scale=16.0, enabled=precision == "fp16")
    image = torch.randn(2, 1, 16, 16, 16, generator=torch.Generator().manual_seed(world.current().rank)).to(device)
    before = _weights(network)
    with autocast(device, precision):
        logits = model(image)
    scaler.scale(nn.functional.cross_entropy(logits.float(), (image[:, 0] > 0).long())).backward()
    scaler.step(optimizer)
    after = _weights(network)
    if not after.isfinite().all() or torch.equal(before, after):
        raise UserError(f"A step in {precision} on {device} gave no finite gradient. Try --precision fp32.")
    return after.double().sum().item()


def step(device: torch.device, precision: str) -> str:
    network = DynUNet(3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[8, 8, 8]).to(device)
    accelerate(network, device)
    size = world.current().size
    ids = [device.index] if device.type == "cuda" else None
    model = DistributedDataParallel(network, ids, process_group=world.first_ranks(size)) if size > 1 else network
    sums = world.gather(_train(model, network, device, precision))
    if not np.allclose(sums, sums[0], rtol=0, atol=1e-4):
        raise UserError("The ranks' weights differ after a step. Try --backend gloo, or other nodes.")
    return f"a small DynUNet in {precision}" + (", with equal weights on all ranks after it" if size > 1 else "")


def compiled_step(device: torch.device, precision: str, briefly: bool) -> str:
    """`briefly` leaves out vector instructions and precompiled headers, which are half the time on a CPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread has its own
    network = nn.Sequential(nn.Conv3d(1, 2, 3, padding=1), nn.LeakyReLU()).to(device)
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False} if briefly else {}
    began = time.perf_counter()
    with torch._inductor.config.patch(options):
        _train(torch.compile(network, fullgraph=True), network, device, precision)
    return f"compiled and ran in {time.perf_counter() - began:.0f} s"
