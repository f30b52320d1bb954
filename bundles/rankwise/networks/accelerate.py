"""Faster CPU kernels for a 3D network, with the same parameters and, within rounding, the same results.

Three things make the difference. Activations stay channels-last, oneDNN's own layout, so that no convolution reorders
them. Instance norm works in that layout. And in fp32, where oneDNN already runs near the processor's peak, 3x3x3
convolutions use Winograd's algorithm along the first axis, which needs half the multiplications.
"""

import ctypes
import math
import platform
from typing import Any

import torch
from monai.networks import blocks, nets
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

# These never `view` an activation, so their layers may hand each other any layout. Subclasses are not trusted.
_ANY_LAYOUT = (
    nets.DynUNet,
    nets.SegResNet,
    nets.UNet,
    blocks.Convolution,
    blocks.UnetBasicBlock,
    blocks.UnetResBlock,
    blocks.UnetUpBlock,
    blocks.UnetrUpBlock,
    nn.Conv3d,
)


def accelerate(network: nn.Module, device: torch.device) -> None:
    """Swap faster kernels into `network`, in place. Parameters, state-dict keys and the outputs' layout are kept.

    Only the CPU is affected: cuDNN chooses its own algorithms and layouts. The stock kernels still run for a
    `MetaTensor`, and under `torch.compile` or tracing. Second derivatives and `torch.jit.script` need a plain network.
    """
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    if not _takes_any_layout(network):
        for child in network.children():
            accelerate(child, device)
        return
    stock = [layer for layer in network.modules() if type(layer) in _FASTER]
    for layer in stock:
        layer.__class__ = _FASTER[type(layer)]
    if stock and _contiguous_output not in network._forward_hooks.values():
        network.register_forward_hook(_contiguous_output, prepend=True)


def tune_process() -> None:
    """Make glibc keep freed memory, instead of returning each activation to the system and faulting it in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    trim_threshold, mmap_threshold = -1, -3  # option numbers, from malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_threshold, 2**26)  # larger blocks would fragment the heap by gigabytes
    libc.mallopt(trim_threshold, 2**31 - 1)


def _takes_any_layout(module: nn.Module) -> bool:
    homes = ("torch.nn.", "monai.", __name__)
    return type(module) in _ANY_LAYOUT and all(type(part).__module__.startswith(homes) for part in module.modules())


def _contiguous_output(module: nn.Module, inputs: Any, output: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return output.contiguous() if isinstance(output, Tensor) else [head.contiguous() for head in output]


def _is_eager_cpu_batch(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(x) is Tensor and x.is_cpu and x.ndim == 5 and x.numel() > 0


def _is_fp32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _channels_last(x: Tensor) -> Tensor:
    """(B, C, ...) as a contiguous (B, ..., C), which is free when `x` already lies that way in memory."""
    return x.movedim(1, -1).contiguous()


class ChannelsLastConv3d(nn.Conv3d):
    """`Conv3d` that picks the fastest of several equivalent forms."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _is_eager_cpu_batch(input):
            return super()._conv_forward(input, weight, bias)
        x = _channels_last(input)
        if _is_fp32(x) and self.groups == 1 and self.dilation == (1, 1, 1) and self.padding_mode == "zeros":
            form = (self.kernel_size, self.stride, self.padding)
            if form == ((1, 1, 1), (1, 1, 1), (0, 0, 0)):
                return F.linear(x, weight.flatten(1), bias).movedim(-1, 1)
            if form == ((3, 3, 3), (1, 1, 1), (1, 1, 1)):
                if self.in_channels < 8:
                    return _add_bias(_stacked_conv(x, weight), bias)
                # On a small map, transforming the weights costs more than it saves.
                if x.shape[1] >= 8 and x.shape[1:4].numel() >= 1000:
                    return _add_bias(_winograd_conv(x, weight), bias)
        return super()._conv_forward(x.movedim(-1, 1), weight, bias)


class ChannelsLastConvTranspose3d(nn.ConvTranspose3d):
    """`ConvTranspose3d` as one matrix product, when the blocks that it paints do not overlap."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        tiles = self.kernel_size == self.stride and self.padding == self.output_padding == (0, 0, 0)
        dense = self.groups == 1 and self.dilation == (1, 1, 1)
        if not (tiles and dense and output_size is None and _is_eager_cpu_batch(input)):
            return super().forward(input, output_size)
        bias = None if self.bias is None else self.bias.repeat(math.prod(self.stride))
        y = F.linear(_channels_last(input), self.weight.movedim(1, -1).flatten(1).T, bias)
        y = y.unflatten(-1, (*self.stride, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
        return y.flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return (y if bias is None else y + bias).movedim(-1, 1)


def _conv_planes(planes: Tensor, weight: Tensor) -> Tensor:
    """A 3x3 convolution of (N, H, W, C) planes."""
    return _channels_last(F.conv2d(planes.movedim(-1, 1), weight, padding=1))


def _stacked_conv(x: Tensor, weight: Tensor) -> Tensor:
    """A first layer, with each plane's neighbours as extra channels: for a batch of one, conv3d would avoid oneDNN."""
    padded = F.pad(x, (0, 0, 0, 0, 0, 0, 1, 1))
    planes = torch.stack((padded[:, :-2], padded[:, 1:-1], padded[:, 2:]), dim=-1).flatten(-2)
    return _conv_planes(planes.flatten(0, 1), weight.flatten(1, 2)).unflatten(0, x.shape[:2])


# Winograd's F(4, 3), as in Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks": a tile of four output
# planes takes six 2D convolutions instead of twelve. The input matrix is B^T without its outer columns, which belong
# to the neighbouring tiles and hold one entry each: 4 in the first row and 1 in the last.
_INPUT = [[0, -5, 0, 1], [-4, -4, 1, 1], [4, -4, -1, 1], [-2, -1, 2, 1], [2, -1, -2, 1], [4, 0, -5, 0]]
_KERNEL_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def _winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    depth = x.shape[1]
    if depth % 4:
        return _winograd_conv(F.pad(x, (0, 0, 0, 0, 0, 0, 0, -depth % 4)), weight)[:, :depth].contiguous()
    kernels = torch.tensordot(weight.new_tensor(_KERNEL_TIMES_24) / 24, weight.permute(2, 0, 3, 4, 1), dims=1)
    pairs = zip(_WinogradInput.apply(x), kernels, strict=True)
    return _WinogradOutput.apply(len(x), *(_conv_planes(planes, kernel.movedim(-1, 1)) for planes, kernel in pairs))


def _spread(matrix: Tensor, volume: Tensor) -> Tensor:
    """Mix each tile of a (B, D, H, W, C) volume into six planes: (6, B * D / 4, H, W, C)."""
    tiles = volume.reshape(-1, 4, volume.shape[2:].numel())
    planes = volume.new_empty(6, len(tiles), *volume.shape[2:])
    # `mm` writes strided rows directly, where `bmm` would need a second pass to sort the planes.
    for tile, out in zip(tiles, planes.flatten(2).unbind(1), strict=True):
        torch.mm(matrix, tile, out=out)
    return planes


def _collect(matrix: Tensor, planes: tuple[Tensor, ...], batch: int) -> Tensor:
    """The transpose of `_spread`."""
    volume = planes[0].new_empty(batch, 4 * len(planes[0]) // batch, *planes[0].shape[1:])
    for index, out in enumerate(volume.view(len(planes[0]), 4, -1)):
        torch.mm(matrix, torch.stack([part[index] for part in planes]).flatten(1), out=out)
    return volume


class _WinogradInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, ...]:
        ctx.batch = len(x)
        planes = _spread(x.new_tensor(_INPUT), x)
        by_sample = planes.unflatten(1, (ctx.batch, -1))
        by_sample[0, :, 1:].add_(x[:, 3:-1:4], alpha=4)
        by_sample[5, :, :-1].add_(x[:, 4::4])
        return planes.unbind()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        grad = _collect(grads[0].new_tensor(_INPUT).T, grads, ctx.batch)
        grad[:, 3:-1:4].add_(grads[0].unflatten(0, (ctx.batch, -1))[:, 1:], alpha=4)
        grad[:, 4::4].add_(grads[5].unflatten(0, (ctx.batch, -1))[:, :-1])
        return grad


class _WinogradOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: int, *planes: Tensor) -> Tensor:
        return _collect(planes[0].new_tensor(_OUTPUT), planes, batch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_spread(grad.new_tensor(_OUTPUT).T, grad)


class ChannelsLastInstanceNorm3d(nn.InstanceNorm3d):
    """`InstanceNorm3d` without the stock one's round trip through the contiguous layout."""

    def forward(self, input: Tensor) -> Tensor:
        usual = _is_eager_cpu_batch(input) and input.shape[1] == self.num_features and input.shape[2:].numel() > 1
        if not usual or self.track_running_stats:
            return super().forward(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        weight = x.new_ones(self.num_features) if self.weight is None else self.weight
        bias = x.new_zeros(self.num_features) if self.bias is None else self.bias
        return _InstanceNorm.apply(x, weight, bias, self.eps).to(input.dtype)


def _channel_mean(x: Tensor) -> Tensor:
    """The (B, C) means of a (B, D, H, W, C) volume. Adding whole rows first keeps the vector units busy."""
    return x.flatten(1, 2).sum(1).sum(1) / x.shape[1:4].numel()


def _as_row(values: Tensor, x: Tensor) -> Tensor:
    """(B, C) values repeated along a row of `x`, so that a broadcast's inner loop spans the row and not one voxel."""
    return values[:, None, None, None].repeat(1, 1, 1, x.shape[3], 1)


class _InstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        # The result must not be a view: an in-place activation on a view makes autograd copy the gradient twice.
        result = torch.empty_like(x, memory_format=torch.channels_last_3d)
        x = _channels_last(x)
        centred = x - _as_row(_channel_mean(x), x)
        out = torch.mul(centred, centred, out=result.movedim(1, -1))
        inverse_std = (_channel_mean(out) + eps).rsqrt()
        scale = inverse_std * weight
        ctx.save_for_backward(centred, inverse_std, scale)
        torch.addcmul(_as_row(bias[None], x), centred, _as_row(scale, x), out=out)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        centred, inverse_std, scale = ctx.saved_tensors
        grad = _channels_last(grad)
        out = grad * centred
        shift, slope = _channel_mean(grad), _channel_mean(out) * inverse_std
        torch.addcmul(_as_row(-scale * shift, grad), centred, _as_row(-scale * slope * inverse_std, grad), out=out)
        out.addcmul_(grad, _as_row(scale, grad))
        voxels = grad.shape[1:4].numel()
        return out.movedim(-1, 1), slope.sum(0) * voxels, shift.sum(0) * voxels, None


_FASTER: dict[type, type[nn.Module]] = {
    nn.Conv3d: ChannelsLastConv3d,
    nn.ConvTranspose3d: ChannelsLastConvTranspose3d,
    nn.InstanceNorm3d: ChannelsLastInstanceNorm3d,
}
