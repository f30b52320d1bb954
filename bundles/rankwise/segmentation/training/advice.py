"""What a user should hear before the first step."""

import logging
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from rankwise import schema
from rankwise.segmentation.plan import chain
from rankwise.segmentation.training.batch_scale import LARGEST_SHOWN
from rankwise.wording import counted

logger = logging.getLogger(__name__)


def can_split(bundle: str) -> bool:
    """Whether it takes `ranks_per_patch`. A copy under a name of the user's may be of any bundle."""
    return bundle in schema.load("options")["properties"]["ranks_per_patch"]["bundles"] or not chain.stock(bundle)


def ways_to_occupy(ranks: int, batch: int, can_split: bool) -> list[dict[str, int]]:
    """Options that put `ranks` to work on a recipe's `batch`: a larger batch, split patches, and if need be both."""
    scale = -(-ranks // batch)
    ways = [{"batch_scale": scale}]
    if can_split:
        ways.append({"ranks_per_patch": next(size for size in range(scale, ranks + 1) if ranks % size == 0)})
        if scale > LARGEST_SHOWN:
            size = next(size for size in range(-(-scale // LARGEST_SHOWN), ranks + 1) if ranks % size == 0)
            ways.append({"batch_scale": -(-ranks // size // batch), "ranks_per_patch": size})
    return ways


def as_flags(way: dict[str, int]) -> str:
    return " ".join(f"--{name} {value}" for name, value in way.items())


def about_idle_ranks(ranks: int, training_ranks: int, batch: int, given: dict[str, int], can_split: bool) -> None:
    """`batch` is the recipe's, and `given` has the run's `batch_scale` and `ranks_per_patch`."""
    if training_ranks == ranks:
        return
    reset = {name: 1 for name, value in given.items() if value > 1}
    offers = []
    for way in ways_to_occupy(ranks, batch, can_split):
        effects = ["a larger batch in fewer steps"] * (way.get("batch_scale", 1) > 1)
        effects += [f"shown to keep the Dice only up to {LARGEST_SHOWN}"] * (way.get("batch_scale", 1) > LARGEST_SHOWN)
        effects += ["patches split over ranks"] * (way.get("ranks_per_patch", 1) > 1)
        offers.append(f"`{as_flags(reset | way)}`" + f" ({', '.join(effects)})" * bool(effects))
    logger.warning(
        "The global batch of %d leaves %d of %d ranks out of training; they only cache and validate. To use all, pass "
        "%s. Set global_batch_size to %d only if you tune the recipe to it yourself, or start %s.",
        *(batch * given["batch_scale"], ranks - training_ranks, ranks, " or ".join(dict.fromkeys(offers))),
        *(ranks, counted(training_ranks, "rank")),
    )


def about_scale(scale: int, changes: dict[str, list[Any]]) -> None:
    def shown(value: Any) -> str:
        return (
            f"{value:.4g}"
            if isinstance(value, float)
            else str(value)
            if isinstance(value, int)
            else f"({', '.join(map(shown, value))})"
        )

    if changes:
        listed = "; ".join(f"{name} {shown(before)} to {shown(now)}" for name, (before, now) in changes.items())
        logger.info("batch_scale %d changes %s. Schedules and warm-up go by samples, as before.", scale, listed)
    if scale > LARGEST_SHOWN:
        logger.warning("batch_scale is shown to keep the Dice only up to %d.", LARGEST_SHOWN)


def about_network(network: nn.Module) -> None:
    if any(
        isinstance(module, _BatchNorm)
        or (isinstance(module, _DropoutNd) and module.p > 0)
        or getattr(module, "drop_prob", 0)
        for module in network.modules()
    ):
        logger.warning(
            "The network has BatchNorm or dropout, so results depend on the number of ranks and on "
            "micro_batch_size. Instance or group norm does not."
        )
