"""nnU-Net's description of a network, and its tensors, as those of `rankwise.NnUNet`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rankwise.errors import UserError
from rankwise.segmentation.networks.unet import SLOPE, NnUNet

HOME = "dynamic_network_architectures.architectures."
# The classes that a plan may name, and whether each is residual.
NETWORKS = {
    HOME + "unet.PlainConvUNet": False,
    HOME + "unet.ResidualEncoderUNet": True,
    HOME + "residual_unet.ResidualEncoderUNet": True,
    "PlainConvUNet": False,
    "ResidualEncoderUNet": True,
}
MOST_LAYERS = 1000
SIZES = ("n_stages", "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage_decoder", "conv_bias")
WITHOUT_EFFECT = ("dropout_op", "dropout_op_kwargs", "deep_supervision")  # on a prediction
SECOND_NAME = re.compile(r"^decoder\.encoder\.|\.all_modules\.")


@dataclass(frozen=True)
class Axes:
    """nnU-Net reverses a file's axes and then transposes them. Ours are the file's, and a 2D model lacks its first."""

    transpose: Sequence[int]
    dimensions: int

    def ours(self, axis: int) -> int:
        """Of one of its network's."""
        return 2 - self.transpose[axis + 3 - self.dimensions]

    @property
    def order(self) -> list[int]:
        return [list(self.transpose).index(2 - axis) for axis in range(3)]

    @property
    def slice_axis(self) -> int | None:
        return 2 - self.transpose[0] if self.dimensions == 2 else None

    def turned(self, values: Sequence[Any], across_slices: Any = 1) -> list[Any]:
        if len(values) != self.dimensions:
            raise ValueError(f"{values} should have {self.dimensions} values")
        return [[across_slices, *values][-3:][axis] for axis in self.order]


def _of_old_plans(configuration: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    name, depths = configuration["UNet_class_name"], configuration["n_conv_per_stage_encoder"]
    first, most = configuration["UNet_base_num_features"], configuration["unet_max_num_features"]
    return name, {
        "n_stages": len(depths),
        "features_per_stage": [min(first * 2**stage, most) for stage in range(len(depths))],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_blocks_per_stage" if NETWORKS.get(name) else "n_conv_per_stage": depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_bias": True,
    }


def _refuse_other_layers(arguments: Mapping[str, Any], dimensions: int, depth: str) -> None:
    given: dict[str, Any] = {"norm_op": None, "nonlin": None, **arguments}
    given["norm_op_kwargs"] = {"eps": 1e-5, "affine": False, **(given.get("norm_op_kwargs") or {})}
    given["nonlin_kwargs"] = {"negative_slope": SLOPE, **(given.get("nonlin_kwargs") or {}), "inplace": True}
    usual = {
        "conv_op": f"torch.nn.Conv{dimensions}d",
        "norm_op": f"torch.nn.InstanceNorm{dimensions}d",
        "nonlin": "torch.nn.LeakyReLU",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin_kwargs": {"negative_slope": SLOPE, "inplace": True},
        "nonlin_first": False,
        "stem_channels": None,
        "bottleneck_channels": None,
    }
    for name in sorted(given.keys() - {*SIZES, *WITHOUT_EFFECT, depth}):
        value = re.sub(r"\.modules\.\w+", "", given[name]) if isinstance(given[name], str) else given[name]
        if name not in usual or value != usual[name]:
            raise UserError(f"The network is a custom one, with {name} {given[name]}, and cannot be imported.")


def describe(configuration: Mapping[str, Any], axes: Axes, in_channels: int, out_channels: int) -> dict[str, Any]:
    """The network's entry in our plan."""
    architecture = configuration.get("architecture")
    name, arguments = (
        (architecture["network_class_name"], architecture["arch_kwargs"])
        if architecture
        else _of_old_plans(configuration)
    )
    if name not in NETWORKS:
        raise UserError(f"The network {name} is a custom one. Only PlainConvUNet and ResidualEncoderUNet import.")
    depth, stages = "n_blocks_per_stage" if NETWORKS[name] else "n_conv_per_stage", arguments["n_stages"]
    if architecture:
        _refuse_other_layers(arguments, axes.dimensions, depth)
    if stages * int(np.max(arguments[depth]) + np.max(arguments["n_conv_per_stage_decoder"])) > MOST_LAYERS:
        raise ValueError(f"its network would have over {MOST_LAYERS} layers")

    def each(key: str, count: int = stages) -> list[Any]:
        values = [arguments[key]] * count if isinstance(arguments[key], int) else list(arguments[key])
        if len(values) != count:
            raise ValueError(f"{key} has {len(values)} entries for {count} stages")
        return values

    def sides(key: str) -> list[list[int]]:
        return [axes.turned([one] * axes.dimensions if isinstance(one, int) else one) for one in each(key)]

    return {
        "_target_": "rankwise.NnUNet",
        "in_channels": in_channels,
        "out_channels": out_channels,
        "kernel_size": sides("kernel_sizes"),
        "strides": sides("strides"),
        "filters": each("features_per_stage"),
        "residual": NETWORKS[name],
        "blocks": each(depth),
        "decoder_convs": each("n_conv_per_stage_decoder", stages - 1),
        "heads": max(stages - 2, 1),  # nnU-Net gives the coarsest no weight in its loss, so that one is untrained
        "conv_bias": bool(arguments.get("conv_bias")),
        "slice_axis": axes.slice_axis,
    }


def skeleton(spec: Mapping[str, Any]) -> NnUNet:
    """The network without memory for its tensors, so a plan with absurd sizes costs nothing."""
    with torch.device("meta"):
        return NnUNet(**{name: value for name, value in spec.items() if name != "_target_"})


def convert(theirs: Mapping[str, Any], spec: Mapping[str, Any], axes: Axes, source: str) -> dict[str, torch.Tensor]:
    """Our state dict. Every tensor of the network must be there in its shape, and every other one accounted for."""
    own, state = skeleton(spec).state_dict(), {}
    unused_heads = tuple(f"decoder.seg_layers.{index}." for index in range(len(spec["strides"]) - 1 - spec["heads"]))

    def misfit(reason: str) -> UserError:
        return UserError(
            f"The plan does not fit the weights in {source}: {reason}. Use the plans.json and dataset.json that it was "
            "trained with. If its trainer builds a custom network, it cannot be imported."
        )

    for name, tensor in theirs.items():
        key = re.sub(r"^(module\.|_orig_mod\.)+", "", str(name))
        if SECOND_NAME.search(key) or key.startswith(unused_heads):
            continue
        if key not in own or not isinstance(tensor, torch.Tensor):
            raise misfit(f"the planned network has no place for {key}")
        if tensor.ndim == 2 + axes.dimensions:
            tensor = tensor if axes.dimensions == 3 else tensor.unsqueeze(2)
            tensor = tensor.permute(0, 1, *(2 + axis for axis in axes.order))
        if tensor.shape != own[key].shape:
            raise misfit(f"{key} has the shape {list(tensor.shape)}, and the plan asks for {list(own[key].shape)}")
        if not tensor.isfinite().all():
            raise UserError(f"{key} in {source} is not finite: the training diverged, or the file is damaged.")
        state[key] = tensor.float().clone(memory_format=torch.contiguous_format)
    if missing := [key for key in own if key not in state]:
        raise misfit(f"they lack {len(missing)} of its {len(own)} tensors, such as {missing[0]}")
    return {key: state[key] for key in own}
