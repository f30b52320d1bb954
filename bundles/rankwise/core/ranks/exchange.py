"""Sending tensors to single ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwise.core.ranks.world import backend


def start_exchange(group: Any, sends: dict[int, torch.Tensor], receives: dict[int, torch.Tensor]) -> Callable[[], None]:
    """Start sending to and receiving from ranks of `group`, by their number in it. Call the result to finish."""
    if group is None or not (sends or receives):
        return lambda: None

    def staged(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu() if tensor.is_cuda and "nccl" not in str(backend()) else tensor  # gloo sends from the host

    arriving = {peer: staged(tensor) for peer, tensor in receives.items()}
    operations = [dist.P2POp(dist.irecv, tensor, group=group, group_peer=peer) for peer, tensor in arriving.items()]
    operations += [
        dist.P2POp(dist.isend, staged(tensor), group=group, group_peer=peer) for peer, tensor in sends.items()
    ]
    works = dist.batch_isend_irecv(operations)

    def finish() -> None:
        for work in works:
            work.wait()  # under NCCL, the stream waits and the host does not
        operations.clear()
        for peer, tensor in arriving.items():
            if tensor is not receives[peer]:
                receives[peer].copy_(tensor)

    return finish
