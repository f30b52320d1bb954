"""Faster CPU kernels for a 3D network, with the same parameters and, within rounding, the same results.

Three things make the difference. Activations stay channels-last, oneDNN's own layout, so that no convolution reorders
them. Instance norm works in that layout. And in fp32, where oneDNN already runs near the processor's peak, 3x3x3
convolutions use Winograd's algorithm along the first axis, which needs half the multiplications.
"""

from typing import Any

import torch
from monai.networks import blocks, nets
from torch import Tensor, nn

from rankwise.extras.kernels.convolution import ChannelsLastConv3d, ChannelsLastConvTranspose3d
from rankwise.extras.kernels.depthwise import (
    DepthwiseConv3d,
    DepthwiseConvTranspose3d,
    DepthwiseGroupNorm,
    is_depthwise,
)
from rankwise.extras.kernels.instance_norm import ChannelsLastInstanceNorm3d

_FASTER: dict[type, type[nn.Module]] = {
    nn.Conv3d: ChannelsLastConv3d,
    nn.ConvTranspose3d: ChannelsLastConvTranspose3d,
    nn.InstanceNorm3d: ChannelsLastInstanceNorm3d,
}
_DEPTHWISE: dict[type, type[nn.Module]] = {
    nn.Conv3d: DepthwiseConv3d,
    nn.ConvTranspose3d: DepthwiseConvTranspose3d,
    nn.GroupNorm: DepthwiseGroupNorm,
}

# These, and our own U-Nets, never `view` an activation, so their layers may hand each other any layout.
# Subclasses are not trusted.
_ANY_LAYOUT = (
    nets.DynUNet,
    nets.MedNeXt,
    nets.SegResNet,
    nets.UNet,
    blocks.Convolution,
    blocks.UnetBasicBlock,
    blocks.UnetResBlock,
    blocks.UnetUpBlock,
    blocks.UnetrUpBlock,
    nn.Conv3d,
)
_OUR_UNETS = ("rankwise.segmentation.networks.unet", "rankwise.segmentation.networks.strided")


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
    for layer in network.modules() if isinstance(network, nets.MedNeXt) else ():
        if type(layer) in _DEPTHWISE and is_depthwise(layer):
            layer.__class__ = _DEPTHWISE[type(layer)]
    stock = [layer for layer in network.modules() if type(layer) in _FASTER]
    for layer in stock:
        layer.__class__ = _FASTER[type(layer)]
    if stock and _contiguous_output not in network._forward_hooks.values():
        network.register_forward_hook(_contiguous_output, prepend=True)


def _takes_any_layout(module: nn.Module) -> bool:
    homes = ("torch.nn.", "monai.", "rankwise.extras.kernels.", *_OUR_UNETS)
    is_known = type(module) in _ANY_LAYOUT or type(module).__module__ in _OUR_UNETS
    return is_known and all(type(part).__module__.startswith(homes) for part in module.modules())


def _contiguous_output(module: nn.Module, inputs: Any, output: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return output.contiguous() if isinstance(output, Tensor) else [head.contiguous() for head in output]
