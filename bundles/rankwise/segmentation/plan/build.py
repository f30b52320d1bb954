"""From a plan to its network and transforms, and from a network to the plan's description of it."""

import logging
import re
from pydoc import locate
from typing import Any

import numpy as np
from monai.bundle import ConfigComponent
from monai.networks.nets import DynUNet, MedNeXt
from monai.transforms import LoadImaged, Transform
from monai.transforms.io.array import SUPPORTED_READERS
from torch import nn

from rankwise.errors import UserError
from rankwise.segmentation.networks.unet import check_multiples
from rankwise.segmentation.plan import presets
from rankwise.segmentation.plan.chain import DTYPES, arithmetic
from rankwise.segmentation.plan.lookup import find_class, full_name
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.plan.trust import REMEDY

logger = logging.getLogger(__name__)


def locate_class(target: str) -> Any:
    """For a config's target. It imports whatever is named, so never give it a plan's."""
    return locate(full_name(target))


def _instantiate(spec: Any) -> Any:
    """Unlike a config, a plan can hold no expression and can call nothing but a module's class."""
    if isinstance(spec, list):
        return [_instantiate(inner) for inner in spec]
    if not isinstance(spec, dict):
        return spec
    arguments = {key: _instantiate(inner) for key, inner in spec.items() if key not in ConfigComponent.non_arg_keys}
    if "_target_" not in spec:
        return arguments
    target = spec["_target_"]
    if (kind := find_class(str(target), nn.Module)) is None:
        raise UserError(
            f"The plan's network needs {target}, which is not an importable torch.nn.Module class. Put its module on "
            f"PYTHONPATH, or add the overlay that defines network_def. {REMEDY}"
        )
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot build {target}: {error} Correct network_def or the plan's network.") from error


def build_transform(spec: dict[str, Any], plan: Plan) -> Transform:
    """One step of the plan's chain. Nothing is called but the constructors of transforms."""
    target = spec.get("_target_", "a step")

    def refuse(reason: object) -> UserError:
        return UserError(
            f"The plan alone cannot repeat {target} in preprocessing: {reason}. To evaluate or predict, give the "
            "config the same preprocessing as in training."
        )

    def value(part: Any) -> Any:
        match part:
            case list():
                return [value(inner) for inner in part]
            case {"_target_": _}:
                return build_transform(part, plan)
            case {"_plan_": str(name)} if name[:1] != "_" and not callable(getattr(plan, name, callable)):
                return getattr(plan, name)
            case {"_lambda_": str(text)} if function := arithmetic(text):
                return function
            case {"_dtype_": str(name)} if name in DTYPES:
                return DTYPES[name]
            case {"_opaque_": text} | {"_plan_": text} | {"_lambda_": text} | {"_dtype_": text}:
                raise refuse(f"a plan cannot hold `{text}`")
            case dict():
                return {key: value(inner) for key, inner in part.items()}
        return part

    if re.fullmatch(r"(monai\.[\w.]+\.)?LoadImage(d|D|Dict)", str(target)):
        reader = spec.get("reader") or "NibabelReader"
        name = str(reader.get("_target_") if isinstance(reader, dict) else reader).rpartition(".")[2]
        if name.lower() in SUPPORTED_READERS:
            return LoadImaged(spec.get("keys", "image"))  # `Preprocessing` reads in its place, so no more of it counts
    arguments = value({key: inner for key, inner in spec.items() if key != "_target_"})
    if (kind := find_class(str(target), Transform)) is None:
        raise refuse(
            "a plan builds only MONAI Transform classes, whose module is on PYTHONPATH or has --trust_code true"
        )
    # MONAI's readers and writers call whatever class their arguments name.
    if any(base.__module__.startswith("monai.transforms.io") for base in kind.__mro__):
        raise refuse("a plan builds only MONAI Transform classes, and no reader or writer")
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        raise refuse(error) from error


def build_network(plan: Plan, **changes: Any) -> nn.Module:
    """The plan's network. `changes` replace its arguments, unless the plan belongs to weights that fix them."""
    spec = plan.network if plan.has_weights else presets.changed(plan.network, changes)
    if plan.has_weights and (unheeded := [name for name, value in changes.items() if spec.get(name) != value]):
        logger.info("The weights keep their architecture, so network_def's %s does not apply.", ", ".join(unheeded))
    network = _instantiate(spec)
    network.rankwise_spec = spec
    if plan.quick and isinstance(network, DynUNet):
        for name, weight in network.named_parameters():
            if re.fullmatch(r"(output_block|deep_supervision_heads)\..*bias", name):
                weight.data[0 if plan.sigmoid else 1 :] += plan.quick["head_bias"]
    return network


def describe_network(network: nn.Module, id: str = "network_def", config: Any = None) -> dict[str, Any]:
    """What `build_network` needs to make this network again. `config` is that of `id`, with its values."""
    spec = getattr(network, "rankwise_spec", None) or config
    if isinstance(spec, dict) and isinstance(spec.get("_target_"), str):
        return spec
    logger.warning("%s is no `_target_` component, so evaluation and inference will need the same overlay.", id)
    return {"_target_": f"<{type(network).__name__}>"}


def check_patch_size(network: nn.Module, patch_size: list[int]) -> None:
    if check := getattr(network, "check_patch_size", None):
        check(patch_size)
    elif isinstance(network, MedNeXt):
        check_multiples(patch_size, np.full(3, 2 ** len(network.down_blocks)))
    elif hasattr(network, "strides"):
        divisors = presets.patch_divisors({"_target_": type(network).__name__, "strides": network.strides})
        if divisors is not None:
            check_multiples(patch_size, divisors)
