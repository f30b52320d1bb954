"""A convolution of a slab.

Its own kernel runs on the slab as if zeros lay beyond, while the neighbours' planes travel. A convolution is linear, so
their part is then added to the outermost planes. The backward pass mirrors that, and no slab is ever copied.

torch's DTensor exchanges halos too, but only along the last axis, for equal slabs, and with no padding under a stride.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from rankwise.extras.kernels.layout import needs_fp32
from rankwise.extras.split.survey import Layer
from rankwise.extras.split.team import Pair, Team


@dataclass
class _Crossing:
    """One call's exchange. Sides are 0 for the lower and 1 for the higher."""

    conv: Any
    dim: int
    reach: tuple[int, int]
    team: Team
    arrival: Callable[[], Pair] = tuple

    def edge(self, volume: Tensor, side: int, planes: int) -> Tensor:
        return volume.narrow(self.dim, -planes if side else 0, planes)

    def settings(self) -> tuple[Any, ...]:
        """The convolution's own, as `aten.convolution` takes them, but with no padding across the cut."""
        padding = [0 if axis + 2 == self.dim else size for axis, size in enumerate(self.conv.padding)]
        return self.conv.stride, padding, self.conv.dilation, False, [0] * 3, self.conv.groups

    def padded(self, halo: Tensor, side: int) -> Tensor:
        """With zeros in the slab's place, for as many outputs as the halo reaches."""
        stride = self.conv.stride[self.dim - 2]
        zeros = (self.reach[side] - 1) // stride * stride
        return F.pad(halo, (0, 0) * (4 - self.dim) + ((zeros, 0) if side else (0, zeros))) if zeros else halo


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, crossing: _Crossing) -> Tensor:
        ctx.crossing = crossing
        wanted = crossing.reach[::-1]  # the lower neighbour needs our first planes as its higher halo
        crossing.arrival = crossing.team.exchange(
            [crossing.edge(x, side, planes) if planes else None for side, planes in enumerate(wanted)]
        )
        # Autograd would make a view of `x` itself, and a view of one sample no longer counts as channels-last.
        return x.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        crossing = ctx.crossing
        for side, theirs in enumerate(crossing.arrival()):
            if theirs is not None:  # in place, since the convolution has made `grad` for us alone
                crossing.edge(grad, side, theirs.shape[crossing.dim]).add_(theirs)
        return grad, None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: Tensor, x: Tensor, crossing: _Crossing) -> Tensor:
        # A convolution does not keep its output. Told that it changes, autograd would copy its gradient.
        result = y.data
        halos = [halo if halo is None else halo.to(y.dtype) for halo in crossing.arrival()]
        for side, halo in enumerate(halos):
            if halo is not None:
                taps = crossing.edge(weight, side, crossing.reach[side]).to(y.dtype)
                part = torch.ops.aten.convolution(crossing.padded(halo, side), taps, None, *crossing.settings())
                crossing.edge(result, side, part.shape[crossing.dim]).add_(part)
        ctx.crossing, ctx.input = crossing, (x.shape, x.dtype)
        ctx.save_for_backward(weight, *halos)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        crossing, (shape, dtype), (weight, *halos) = ctx.crossing, ctx.input, ctx.saved_tensors
        dim, wanted = crossing.dim, [ctx.needs_input_grad[2], ctx.needs_input_grad[1], False]
        weight_grad, outgoing = torch.zeros_like(weight) if wanted[1] else None, []
        for side, (halo, planes) in enumerate(zip(halos, crossing.reach, strict=True)):
            if halo is None:  # nothing is sent, but the other side receives this shape
                outgoing.append(
                    grad.new_empty(*shape[:dim], planes, *shape[dim + 1 :], dtype=dtype) if planes else None
                )
                continue
            reached = crossing.edge(grad, side, -(-planes // crossing.conv.stride[dim - 2]))
            padded, taps = crossing.padded(halo, side), crossing.edge(weight, side, planes)
            kind = weight.dtype if needs_fp32(padded, taps) else grad.dtype
            halo_grad, taps_grad, _ = torch.ops.aten.convolution_backward(
                reached.to(kind), padded.to(kind), taps.to(kind), None, *crossing.settings(), wanted
            )
            outgoing.append(crossing.edge(halo_grad, side, planes).to(dtype) if wanted[0] else None)
            if weight_grad is not None:
                crossing.edge(weight_grad, side, planes).add_(taps_grad)
        if wanted[0]:
            crossing.arrival = crossing.team.exchange(outgoing)
        return grad, weight_grad, None, None


def convolve(layer: Layer, axis: int, team: Team, x: Tensor) -> Tensor:
    conv = layer.module
    crossing = _Crossing(conv, axis + 2, layer.reach(axis), team)
    x = _Send.apply(x, crossing)
    return _Receive.apply(type(conv).forward(conv, x), conv.weight, x, crossing)  # type: ignore[no-any-return]
