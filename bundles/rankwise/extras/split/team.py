"""The ranks that share a patch, in the order of their slabs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rankwise.core.ranks import world
from rankwise.core.ranks.clock import Mark
from rankwise.core.ranks.exchange import start_exchange

Pair = Sequence[Tensor | None]  # what goes with the lower neighbour, and with the higher


def _at_least_fp32(tensor: Tensor, **how: Any) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), **how)


class Team:
    """`waits` are the stretches that this rank has stood still for the others.

    Without a `group` nothing travels: all shapes and kernels are the real ones, but the values are not.
    """

    def __init__(self, index: int, size: int, group: Any, device: torch.device) -> None:
        self.index, self.size, self.group, self.device = index, size, group, device
        self.waits: list[tuple[Mark, Mark]] = []

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = Mark(self.device)
        yield
        self.waits.append((start, Mark(self.device)))

    def summed(self, tensor: Tensor) -> Tensor:
        """In at least fp32, and without a gradient."""
        total = _at_least_fp32(tensor.detach(), memory_format=torch.contiguous_format, copy=True)
        with self._waiting():
            world.sum_over(self.group, total)
        return total

    def exchange(self, outgoing: Pair) -> Callable[[], Pair]:
        """Start sending to both neighbours. Call the result for what they have sent.

        All ranks pass the same shapes. What would cross an end of the patch is dropped, and None comes from there.
        """
        if self.device.type == "cpu":  # where a thin slab is convolved in fp32, and its neighbour may not be
            outgoing = [part if part is None else _at_least_fp32(part) for part in outgoing]
        sends, receives = {}, {}
        neighbours = (self.index - 1, self.index + 1)
        for neighbour, given, like in zip(neighbours, outgoing, outgoing[::-1], strict=True):
            if 0 <= neighbour < self.size and given is not None:
                sends[neighbour] = given.contiguous()
            if 0 <= neighbour < self.size and like is not None:
                receives[neighbour] = like.new_zeros(like.shape)
        wait = start_exchange(self.group, sends, receives)

        def finish() -> Pair:
            with self._waiting():
                wait()
            return [receives.get(neighbour) for neighbour in neighbours]

        return finish
