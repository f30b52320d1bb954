"""Giving each rank a device that works, and connecting the ranks with a backend that suits their devices."""

import logging
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rankwise.core.ranks import heartbeat, resources, world
from rankwise.errors import UserError
from rankwise.wording import counted

logger = logging.getLogger(__name__)


class Seat(NamedTuple):
    """Where a rank computes. `gpu` is the card's UUID, since its index depends on which cards the rank may see."""

    host: str
    option: str
    gpu: str | None = None
    gpus_seen: int = 0
    problem: str | None = None


def claim_gpu(device: torch.device) -> str:
    """Make a GPU the current one, see that it runs a kernel, and return its UUID."""
    if device.index >= (count := torch.cuda.device_count()):
        raise UserError(
            f"device is {device}, but this rank sees {counted(count, 'GPU')}, numbered from 0. Pass --device auto."
        )
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        line = str(error).strip().splitlines()[0]
        if "no kernel image" not in line and "PTX" not in line:
            raise UserError(f"{device} does not work ({line}). See nvidia-smi: another process may hold it.") from error
        card = "{} (sm_{}{})".format(torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device))
        raise resources.unusable(
            card, f"it has kernels for {' '.join(torch.cuda.get_arch_list())} only ({line})"
        ) from error
    return str(torch.cuda.get_device_properties(device).uuid)


def _take_seat(option: str) -> Seat:
    host = socket.gethostname()
    try:
        with heartbeat.waiting(
            lambda: f"The GPU driver on {host} does not answer. Try nvidia-smi there, or another node."
        ):
            resources.refuse_unusable_gpus(option)
            device = resources.choose_device(option)
            gpu = claim_gpu(device) if device.type == "cuda" else None
    except UserError as error:
        return Seat(host, option, problem=str(error))
    return Seat(host, option, gpu, torch.cuda.device_count() if gpu else 0)


def choose_backend(backend: str, seats: Sequence[Seat]) -> tuple[str, str | None]:
    """The backend for these ranks, and a warning if one is due. Raises if they cannot work together."""
    places = [(seat.host, seat.gpu) for seat in seats if seat.gpu]
    for rank, seat in enumerate(seats):
        who = f"Rank {rank} on {seat.host}"
        if seat.problem:
            raise UserError(seat.problem if len(seats) == 1 else f"{who}: {seat.problem}")
        if places and not seat.gpu and seat.option == "auto":
            raise UserError(
                f"{who} sees no GPU, while others do, and would hold them all to a CPU's speed. "
                "Give every rank a GPU, or pass --device cpu."
            )
    if len(seats) == 1 or backend not in ("auto", "nccl"):
        return backend, None
    if len(places) < len(seats):
        if backend == "nccl":
            raise UserError("backend is nccl, which needs a GPU for every rank. Pass --backend auto.")
        return "gloo", None
    if sharing := next((place for place in places if places.count(place) > 1), None):
        ranks = ", ".join(str(rank) for rank, place in enumerate(places) if place == sharing)
        fact = f"Ranks {ranks} share one GPU on {sharing[0]}, which NCCL refuses"
        if backend == "nccl":
            raise UserError(f"{fact}. Give each rank its own GPU, or pass --backend auto to use gloo.")
        return "gloo", f"{fact}, so gradients go through gloo. For speed, give each rank its own GPU."
    hosts = [seat.host for seat in seats]
    if any(seat.gpus_seen < hosts.count(seat.host) for seat in seats):
        return "nccl", (
            "Ranks cannot see their neighbours' GPUs, as under --gpus-per-task, so NCCL may fail or take a slower "
            "path. Ask Slurm for --gpus-per-node instead."
        )
    return "nccl", None


def join(device: str | torch.device, backend: str = "auto") -> torch.device:
    """Return this rank's device once all ranks have exchanged data on theirs. One rank's fault is raised on all."""
    world.find_ranks()  # a rank's GPU depends on which ranks share its host
    seats = [Seat(*seat) for seat in world.roll_call(_take_seat(str(device)))]
    try:
        # A process group that is already there keeps its backend, so then only the seats are checked.
        backend, warning = choose_backend("gloo" if world.backend() else backend, seats)
    except UserError:
        world.gather(None)  # rank 0 may host the roll call, and must not leave before all have read it
        raise
    if warning:
        logger.warning(warning)
    resources.device_in_use = chosen = resources.choose_device(device)
    world.connect(backend, chosen)
    world.sync_ignite()
    return chosen
