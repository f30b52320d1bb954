"""Following a patch through a network, without values, to learn its layers' sizes and whether it can be split."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rankwise.errors import UserError
from rankwise.segmentation.networks.heads import heads_of

KNOWN = (nn.Conv3d, nn.ConvTranspose3d, nn.InstanceNorm3d, nn.AvgPool3d, nn.MaxPool3d)
# These work voxel by voxel too, but not every torch marks them so.
BY_VOXEL = {
    "alias",
    "clone",
    "detach",
    "_to_copy",
    "leaky_relu",
    "relu",
    "_prelu_kernel",
    "elu",
    "gelu",
    "silu",
    "mish",
}


@dataclass
class Layer:
    """A layer that mixes voxels or changes their number, with the shapes of one sample's input and output."""

    module: Any
    before: torch.Size
    after: torch.Size

    @property
    def work(self) -> int:
        """Multiplications in a forward pass, or for a layer that only streams memory about as many as cost the same."""
        if isinstance(self.module, nn.Conv3d | nn.ConvTranspose3d):
            return int(self.module.weight.numel() * min(self.before[2:].numel(), self.after[2:].numel()))
        return 50 * self.before.numel()

    def reach(self, axis: int) -> tuple[int, int]:
        """The planes that a slab needs from its lower and its higher neighbour."""
        if not isinstance(self.module, nn.Conv3d):
            return 0, 0
        padding = int(self.module.padding[axis])
        return padding, max(self.module.kernel_size[axis] - padding - self.module.stride[axis], 0)


def refuse(what: str) -> UserError:
    return UserError(f"ranks_per_patch cannot split {what}. Leave it at 1; batch_scale works with any network.")


def _obstacle(module: Any, before: torch.Size, after: torch.Size) -> str | None:
    if not type(module).__module__.startswith(("torch.nn.", "rankwise.extras.kernels.")):
        return "its class has changed torch's"
    if isinstance(module, nn.InstanceNorm3d):
        return "it tracks running statistics" if module.track_running_stats else None
    kernel, stride, dilation = (
        np.broadcast_to(getattr(module, name, 1), 3) for name in ("kernel_size", "stride", "dilation")
    )
    fine, coarse = (after, before) if isinstance(module, nn.ConvTranspose3d) else (before, after)
    if (dilation > 1).any() or isinstance(module.padding, str) or getattr(module, "padding_mode", "zeros") != "zeros":
        return "it is dilated, or its padding is not a number of zeros"
    if not isinstance(module, nn.Conv3d) and ((kernel != stride).any() or np.any(module.padding)):
        return "its kernel differs from its stride, or it pads"
    return "its sizes do not differ by exactly its stride" if np.any(stride * coarse[2:] != fine[2:]) else None


def _without_values(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty_like(tensor, device="meta")


class _Follower(TorchDispatchMode):
    """Notes the `KNOWN` layers. Whatever happens between them must treat each voxel alone."""

    def __init__(self) -> None:
        super().__init__()
        self.inside: list[tuple[str, nn.Module]] = []
        self.layers: dict[nn.Module, Layer] = {}

    def _refuse(self, reason: str) -> UserError:
        name, module = self.inside[-1]
        return refuse(f"the {f'layer {name}' if name else 'network'} ({type(module).__name__}): {reason}")

    def enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        self.inside.append((name, module))
        if isinstance(module, _DropoutNd) and module.p > 0:
            raise self._refuse("it draws at random")
        if isinstance(module, _NormBase | nn.GroupNorm | nn.LayerNorm) and not isinstance(module, KNOWN):
            raise self._refuse("of the norms, only InstanceNorm3d pools its sums over slabs")

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, KNOWN):
            if not isinstance(output, Tensor):
                raise self._refuse("it returns indices")
            if module in self.layers:
                raise self._refuse("it is used twice")
            if reason := _obstacle(module, inputs[0].shape, output.shape):
                raise self._refuse(reason)
            self.layers[module] = Layer(module, inputs[0].shape, output.shape)
        self.inside.pop()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__.rstrip("_")
        given = [part for part in tree_leaves((args, kwargs)) if isinstance(part, Tensor)]
        if self.inside and not isinstance(self.inside[-1][1], KNOWN):
            joins_channels = name == "cat" and args[1:] == (1,)
            by_voxel = joins_channels or name in BY_VOXEL or torch.Tag.pointwise in operator.tags
            is_weight = [part.shape[-3:].numel() == 1 or part.ndim == 1 for part in given]
            if not (by_voxel or (given and all(is_weight))):
                raise self._refuse(f"it calls {name}, which may need more than a slab")
        args, kwargs = tree_map_only(Tensor, _without_values, (args, kwargs or {}))
        return operator(*args, **kwargs)


def survey(network: nn.Module, shape: Sequence[int]) -> tuple[list[Layer], list[torch.Size]]:
    """The layers in the order that a sample of `shape`, channels first, passes them; and the shapes of its logits."""
    follower, image = _Follower(), torch.empty(1, *shape, dtype=next(network.parameters()).dtype, device="meta")
    with ExitStack() as hooks, torch.no_grad():
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(follower.enter, name)))
            hooks.enter_context(module.register_forward_hook(follower.leave))
        with follower:
            output = network(image)
    return list(follower.layers.values()), [head.shape for head in heads_of(network, output)]
