"""A network that takes a slab and returns its logits, for as long as a forward pass lasts.

Where all ranks hold a whole map, each has only its own part of the map's gradient. The parts add up to the gradient,
as the slabs' do, so one sum over ranks completes the gradient of every weight.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, autograd, nn
from torch.nn import functional as F

from rankwise.extras.split import halos, norm, slabs
from rankwise.extras.split.survey import Layer, survey
from rankwise.extras.split.team import Team


class _Sum(autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, team: Team) -> Tensor:
        ctx.team = team
        return team.summed(part).to(part.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.team.summed(grad).to(grad.dtype), None


class SplitNetwork:
    """`shape` is a whole sample's. `heads` are the whole shapes of the network's logits."""

    def __init__(self, network: nn.Module, shape: Sequence[int], team: Team) -> None:
        self.team = team
        self.layers, self.heads = survey(network, shape)
        self.slabs = slabs.choose(self.layers, team.size)
        forwards = {layer.module: self._forward_of(layer) for layer in self.layers}
        self._forwards = {module: forward for module, forward in forwards.items() if forward}

    def gathered(self, slab: Tensor, whole: Sequence[int]) -> Tensor:
        dim, planes = self.slabs.dim, self.slabs.planes(whole, self.team.index)
        in_place = F.pad(slab, (0, 0) * (4 - dim) + (planes.start, whole[dim] - planes.stop))
        return _Sum.apply(in_place, self.team)  # type: ignore[no-any-return]

    def _forward_of(self, layer: Layer) -> Callable[[Tensor], Tensor] | None:
        """None for a layer that needs no change."""
        cut, team, module = self.slabs, self.team, layer.module
        if not cut.shares(layer):
            if cut.cuts(layer.before):
                return lambda x: type(module).forward(module, self.gathered(x, layer.before))
            return (lambda x: cut.of(type(module).forward(module, x), team.index)) if cut.cuts(layer.after) else None
        if isinstance(module, nn.InstanceNorm3d):
            share = len(cut.planes(layer.before, team.index)) / layer.before[cut.dim]
            return partial(norm.normalise, module, norm.Pool(team, share))
        return partial(halos.convolve, layer, cut.axis, team) if any(layer.reach(cut.axis)) else None

    @contextmanager
    def on_slabs(self) -> Iterator[None]:
        """Outside of this the network is the plain one, as validation and checkpoints need it."""
        for module, forward in self._forwards.items():
            module.forward = forward
        try:
            yield
        finally:
            for module in self._forwards:
                del module.forward

    def __str__(self) -> str:
        patch, cut = self.layers[0].before, self.slabs
        sizes = ", ".join(str(len(cut.planes(patch, index))) for index in range(cut.ranks))
        gathers = "" if all(map(cut.shares, self.layers)) else f"; maps of under {cut.coarsest} planes are gathered"
        return f"slabs of {sizes} planes along axis {cut.axis}{gathers}"
