"""Which of a network's several outputs is its prediction."""

import math
from collections.abc import Mapping
from typing import Any

from monai.networks.nets import DAF3D, BasicUNetPlusPlus, DynUNet
from torch import Tensor

from rankwise.errors import UserError


def _final_output(network: Any) -> int | None:
    if isinstance(network, BasicUNetPlusPlus) or (isinstance(network, DAF3D) and network.training):
        return getattr(network, "final_output", -1)
    return getattr(network, "final_output", 0 if isinstance(network, DynUNet | DAF3D) else None)


def heads_of(network: Any, output: Any, final_only: bool = False) -> list[Tensor]:
    """The logits in `output`: the final ones first, then those of deep supervision from fine to coarse.

    Among outputs of one size, the network's attribute `final_output` is the position of the final one.

    Args:
        final_only: only the first will be used, so outputs that are no logits do no harm.
    """
    if isinstance(output, Tensor):
        return list(output.unbind(1)) if output.ndim == 6 else [output]  # DynUNet can stack its outputs
    name = "The network" if network is None else type(network).__name__
    if not isinstance(output, list | tuple):
        what = f"a dictionary of {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise UserError(f"{name} returns {what}. Wrap it in a module that returns its logits, or a list of them.")
    position, given = _final_output(network), [part for part in output if part is not None]
    if position is not None:
        others = [part for part in given if part is not output[position]]
        given = [output[position], *(reversed(others) if position == -1 else others)]
    volumes = [part for part in given if isinstance(part, Tensor) and part.ndim == 5]
    if not volumes or not (final_only or (len(volumes) == len(given) and len({v.shape[1] for v in volumes}) == 1)):
        shapes = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in given]
        raise UserError(
            f"{name} returns {shapes}, which are not all logits of the same classes, and the loss would get each. "
            "Wrap it in a module that returns only its logits."
        )
    volumes.sort(key=lambda part: -math.prod(part.shape[2:]))
    if position is None and len(volumes) > 1 and volumes[0].shape[2:] == volumes[1].shape[2:]:
        raise UserError(
            f"{name} returns several outputs of full size, and nothing says which is the final one. Give its class "
            "the attribute `final_output`: 0 for the first, -1 for the last."
        )
    return volumes
