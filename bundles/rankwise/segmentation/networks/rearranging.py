"""Moving a network's filters to other input channels, and its heads to other outputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

Sources = Sequence[int | None]  # for each new channel or output, which old one it is
Axes = dict[str, list[int]]  # by tensor, those that run over the channels or the outputs


def axes_by_growth(own: Mapping[str, Tensor], grown: Mapping[str, Tensor], size: int, new_size: int) -> Axes | None:
    """`grown` is the same network for `new_size` of them. None if it differs in more than those axes."""
    if grown.keys() - own.keys():
        return None
    found: Axes = {}
    for key, tensor in grown.items():
        for axis, pair in enumerate(zip(own[key].shape, tensor.shape, strict=True)):
            if pair == (size, new_size):
                found.setdefault(key, []).append(axis)
            elif pair[0] != pair[1]:
                return None
    return found or None


def axes_by_width(network: nn.Module, size: int, of_outputs: bool) -> Axes | None:
    """Of the layers that give, or take, `size` channels. None if some might be inner layers."""
    found: Axes = {}
    layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.modules.conv._ConvNd)]
    for index, (name, layer) in enumerate(layers if of_outputs else layers[::-1]):
        outer, inner = (layer.out_channels, layer.in_channels)[:: 1 if of_outputs else -1]
        if (index and inner == size) or (outer == size and layer.groups > 1):
            return None
        if outer == size:
            found[f"{name}.weight".lstrip(".")] = [int(of_outputs == layer.transposed)]
            found |= {f"{name}.bias".lstrip("."): [0]} if of_outputs and layer.bias is not None else {}
    return found or None


def moved(old: Tensor, fresh: Tensor, axes: Sequence[int], sources: Sources) -> Tensor:
    """What has no source keeps its value in `fresh`."""
    result, is_known = old.to(fresh), torch.tensor(True)
    for axis in axes:
        result = result.index_select(axis, torch.tensor([at or 0 for at in sources], device=fresh.device))
        is_known = is_known & _along(axis, old.ndim, [at is not None for at in sources])
    return torch.where(is_known.to(fresh.device), result, fresh) if result.shape == fresh.shape else result


def shared_out(old: Tensor, sources: Sources) -> Tensor:
    """A convolution's filters. New channels share those that are left over, so with none they start at zero."""
    left_over = old[:, [at for at in range(old.shape[1]) if at not in sources]].sum(1)
    return torch.stack([left_over / sources.count(None) if at is None else old[:, at] for at in sources], 1)


def _along(axis: int, dimensions: int, values: list[bool]) -> Tensor:
    return torch.tensor(values).view([-1 if other == axis else 1 for other in range(dimensions)])
