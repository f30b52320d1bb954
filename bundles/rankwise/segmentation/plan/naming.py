"""Which channel and which class each input and output of trained weights is."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data import brats
from rankwise.segmentation.data.labels import BACKGROUND, Labels
from rankwise.segmentation.data.listing import plain_name
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan.plan import Plan
from rankwise.wording import counted

BTCV_CLASSES = "background spleen rkid lkid gall eso liver sto aorta IVC veins pancreas rad lad".split()  # noqa: SIM905
# The Swin UNETR scripts' models, by their numbers of inputs and outputs.
PUBLISHED = {(4, 3): (brats.MODALITIES, ["TC", "WT", "ET"]), (1, 14): (["CT"], BTCV_CLASSES)}


def plan_of(weights: str | Path) -> Plan | None:
    """For its names alone, so the code that it needs is of no account."""
    path = Path(weights).with_name("plan.json")
    return Plan.from_json(read_json(path), path) if path.is_file() else None


def positions(old: Sequence[str], new: Sequence[str], spell: Callable[[str], str] = plain_name) -> list[int | None]:
    """For each of `new`, where `old` has that name. A name that comes twice says nothing, unless all are alike."""
    if list(old) == list(new):
        return [*range(len(new))]
    found: dict[int, int] = {}
    for have, want in (([*map(spell, old)], [*map(spell, new)]), (old, new)):
        found |= {at: have.index(name) for at, name in enumerate(want) if have.count(name) == want.count(name) == 1}
    return [found.get(at) for at in range(len(new))]


def flag(option: str, names: Sequence[str]) -> str:
    """As a shell takes it."""
    listed = ",".join(name for name in names if name != BACKGROUND)
    return f"--{option} {listed if re.fullmatch(r'[-,.A-Za-z0-9_]+', listed) else repr(listed)}"


def stated_channels(options: Options, count: int) -> list[str] | None:
    """None if `weights_channels` is not set."""
    if (names := options.weights_channels) and len(names) != count:
        raise UserError(f"weights_channels has {counted(len(names), 'name')}, but the weights take {count}. Name each.")
    return names and [brats.comparable(name) if brats.modality(name) else name for name in names]


def stated_outputs(options: Options, count: int) -> list[str] | None:
    """None if `weights_classes` is not set. Regions have no background; otherwise it may be left out."""
    if not (names := options.weights_classes):
        return None if names is None else []
    has_background = plain_name(names[0]) == BACKGROUND
    if has_background or len(names) == count - 1:
        names = [BACKGROUND, *names[has_background:]]
    if len(names) != count or len({*names}) != count:
        raise UserError(
            f"weights_classes is {options.weights_classes}, but the weights have {counted(count, 'output')}. "
            "Name each of them once, in order; the background may be left out."
        )
    return list(names)


def for_bare_weights(own: Labels, theirs: Labels, options: Options) -> Labels:
    """The outputs `own` of weights that have no plan, with the values that the data gives them."""
    if not (own.are_named or options.weights_classes):
        if len(theirs.classes) > 1 and own.outputs == theirs.outputs:
            raise UserError(
                "The checkpoint has no plan.json beside it, so nothing says which of its outputs is which class. "
                f"Name them in their order, such as {flag('weights_classes', theirs.output_names)}."
            )
        return theirs
    names = list(theirs.classes)
    order = [names[at] for at in positions(names, list(own.classes)) if at is not None]
    if len(order) == len(names) == len(own.classes) and bool(own.paint) == bool(theirs.paint):
        return theirs.in_order(order)
    try:
        return own.matched(theirs, [*theirs.values, *filter(None, [theirs.ignore])])
    except UserError as error:
        raise UserError(f"{error} Or name the checkpoint's outputs, in their order, with --weights_classes.") from None


def refuse_other_order(plan: Plan, own: Plan, path: object) -> None:
    """`plan` may rename what the plan of the weights at `path` has, but not move it."""
    had, has = (side.labels.output_names if side.labels else [] for side in (own, plan))
    for old, new, spell in ((own.channels, plan.channels, brats.comparable), (had, has, plain_name)):
        if any(found not in (None, at) for at, found in enumerate(positions(old, new, spell))):
            raise UserError(f"{path} has {old} in this order, but the plan has {new}. Use the weights' own plan.")
