"""The option `preset`: each one's network, and the budget that it is planned for."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.plan import mednext
from rankwise.segmentation.plan.topology import DEFAULT, Budget, Topology

Network = dict[str, Any]

UNET = "rankwise.NnUNet"
# What `gpu_memory_gb` is, unless it is set.
MEMORY_GB = {"resenc_m": 8, "resenc_l": 24, "resenc_xl": 40, "mednext": 24, "2d": 8}
DEFAULT_MEMORY_GB = 8
# nnU-Net's feature-map elements at that memory.
ELEMENTS = {"resenc_m": 6.8e8, "resenc_l": 2.1e9, "resenc_xl": 3.6e9, "2d": 8.5e7}
FEWEST_DYNUNET_STAGES = 3


@dataclass(frozen=True)
class Preset:
    """One of `dynunet_ddp`. `network` takes the topology, the input channels and the outputs."""

    budget: Budget
    network: Callable[[Topology, int, int], Network]


def dynunet(fitted: Topology, in_channels: int, out_channels: int) -> Network:
    fitted = fitted.with_stages(FEWEST_DYNUNET_STAGES)
    # nnU-Net gives its coarsest output no weight, so that head is not built.
    heads = len(fitted.strides) - 3
    return {
        "_target_": "monai.networks.nets.DynUNet",
        "spatial_dims": 3,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "kernel_size": fitted.kernels,
        "strides": fitted.strides,
        "upsample_kernel_size": fitted.strides[1:],
        "filters": fitted.filters,
        "trans_bias": True,
        "deep_supervision": heads > 0,
        "deep_supr_num": max(heads, 1),
        "deep_supr_output": "list",
    }


def unet(fitted: Topology, in_channels: int, out_channels: int, residual: bool = False) -> Network:
    fitted = fitted.with_stages(2)
    return {
        "_target_": UNET,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "kernel_size": fitted.kernels,
        "strides": fitted.strides,
        "filters": fitted.filters,
        "residual": residual,
        "blocks": fitted.residual_blocks if residual else 2,
        "decoder_convs": 1 if residual else 2,
        "heads": max(len(fitted.strides) - 2, 1),
        "conv_bias": False,
        "slice_axis": fitted.slice_axis,
    }


def find(name: str | None, memory_gb: float) -> Preset:
    if name is None:
        return Preset(DEFAULT, dynunet)
    if name == "mednext":  # nnU-Net has no budget for it, so it gets that of the residual encoder for the same card
        size, per_gb = mednext.size_for(memory_gb), ELEMENTS["resenc_l"] / MEMORY_GB["resenc_l"]
        return Preset(Budget(per_gb, elements=size.elements, layout=mednext.topology), size.network)
    per_gb = ELEMENTS[name] / MEMORY_GB[name]
    if name == "2d":
        return Preset(Budget(per_gb, batch=12), unet)
    return Preset(Budget(per_gb, share_of_data=1, elements=Topology.residual_elements), partial(unet, residual=True))


def names_for(network: Network) -> list[str]:
    """The presets that plan this kind of network."""
    kind = network["_target_"].rpartition(".")[2]
    if kind == "NnUNet" and network.get("slice_axis") is not None:
        return ["2d"]
    if kind == "NnUNet" and network.get("residual"):
        return ["resenc_m", "resenc_l", "resenc_xl"]
    return ["mednext"] if kind == "MedNeXt" else ["v2"] if network.get("use_v2") else []


def check_name(name: str | None, bundle: str, own: Collection[str]) -> None:
    if name is not None and name not in own:
        raise UserError(f"{bundle} has no preset {name}. Leave preset out, or choose from: {', '.join(own)}.")


def check_network(name: str | None, network: Network, origin: str) -> None:
    """Refuse a preset that cannot take effect, since `origin` has settled the network."""
    if name is not None and name not in (fitting := names_for(network)):
        remedy = f", or set it to {' or '.join(fitting)}" if fitting else ""
        raise UserError(f"{origin} has another network than the preset {name}, and keeps it. Leave preset out{remedy}.")


def changed(network: Network, changes: dict[str, Any]) -> Network:
    """With other arguments. MedNeXt takes the first of a U-Net's `filters`, so that one overlay narrows any preset."""
    result = {**network, **changes}
    if result["_target_"] == mednext.TARGET and isinstance(filters := result.get("filters"), list | tuple) and filters:
        del result["filters"]
        result["init_filters"] = changes.get("init_filters", filters[0])
    return result


def patch_divisors(network: Network) -> Any:
    """What a patch must be a multiple of, on each axis. None for a network that no preset plans."""
    if network["_target_"].endswith(".MedNeXt"):
        return np.full(3, 2 ** len(network.get("blocks_down", range(mednext.MOST_LEVELS))))
    if not network["_target_"].endswith(("DynUNet", UNET)):
        return None
    return np.prod([np.broadcast_to(stride, 3) for stride in network["strides"]], axis=0)
