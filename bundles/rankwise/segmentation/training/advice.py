"""What a user should hear before the first step."""

import logging
from typing import Any

from rankwise import schema
from rankwise.core.ranks import world
from rankwise.segmentation.plan import chain
from rankwise.segmentation.training.batch_scale import LARGEST_SHOWN, Scaled
from rankwise.wording import counted

logger = logging.getLogger(__name__)


def can_split(bundle: str) -> bool:
    """Whether it takes `ranks_per_patch`. A copy under a name of the user's may be of any bundle."""
    return bundle in schema.load("options")["properties"]["ranks_per_patch"]["bundles"] or bundle not in chain.BUNDLES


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
        scale = way.get("batch_scale", 1)
        effects = {
            "a larger batch in fewer steps": scale > 1,
            f"shown to keep the Dice only up to {LARGEST_SHOWN}": scale > LARGEST_SHOWN,
            "patches split over ranks": way.get("ranks_per_patch", 1) > 1,
        }
        told = ", ".join(effect for effect, holds in effects.items() if holds)
        offers.append(f"`{as_flags(reset | way)}` ({told})" if told else f"`{as_flags(reset | way)}`")
    logger.warning(
        "The global batch of %d leaves %d of %d ranks out of training; they only cache and validate. To use all, pass "
        "%s. Set global_batch_size to %d only if you tune the recipe to it yourself, or start %s.",
        *(batch * given["batch_scale"], ranks - training_ranks, ranks, " or ".join(dict.fromkeys(offers))),
        *(ranks, counted(training_ranks, "rank")),
    )


def about_scale(scale: int, changes: dict[str, list[Any]]) -> None:
    def shown(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"({', '.join(map(shown, value))})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    if changes:
        listed = "; ".join(f"{name} {shown(before)} to {shown(now)}" for name, (before, now) in changes.items())
        logger.info("batch_scale %d changes %s. Schedules and warm-up go by samples, as before.", scale, listed)
    if scale > LARGEST_SHOWN:
        logger.warning("batch_scale is shown to keep the Dice only up to %d.", LARGEST_SHOWN)


def before_training(trainer: Any, micro: int, scaled: Scaled) -> dict[str, list[Any]]:
    """Say how the batch is shared. Return all that `batch_scale` has changed, as the recipe's value and the run's."""
    loader, epochs = trainer.loader, trainer.state.max_epochs
    batch, recipe, teams = (
        loader.global_batch_size,
        loader.plan.global_batch_size,
        loader.training_ranks // loader.team_size,
    )
    sizes = {
        "global_batch_size": [recipe, batch],
        "steps": [epochs * loader.steps_per_epoch, loader.last_step_of(epochs)],
    }
    changes = {**sizes, **scaled.changes()} if loader.batch_scale > 1 else {}
    given = {"batch_scale": loader.batch_scale, "ranks_per_patch": loader.team_size}
    about_idle_ranks(world.current().size, loader.training_ranks, recipe, given, can_split(loader.plan.bundle))
    about_scale(loader.batch_scale, changes)
    logger.info(
        "Batch: global %d, per rank %s, micro %d. %s; %s of %s.",
        *(batch, batch // teams if batch % teams == 0 else f"{batch // teams} to {batch // teams + 1}", micro),
        counted(len(loader.dataset.data), "training case"),
        *(counted(epochs, "epoch"), counted(loader.last_step_of(1), "step")),
    )
    return changes
