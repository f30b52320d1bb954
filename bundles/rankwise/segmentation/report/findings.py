"""Naming what holds a model's score back, from the `mistakes` of its validation and from its curves."""

import logging
import math
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise.segmentation.data.survey import Record
from rankwise.segmentation.options import Options
from rankwise.segmentation.plan import quick
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.report import scores
from rankwise.segmentation.report.mistakes import FAR_MM, Case
from rankwise.segmentation.report.run import Run
from rankwise.segmentation.transforms.restore import FOREGROUND
from rankwise.text import as_list
from rankwise.wording import counted

logger = logging.getLogger(__name__)

# Less Dice than this is not worth a user's time.
NOTABLE_DICE = 0.01
# A class counts as found in a case if this share of it is.
FOUND_SHARE = 0.05
# Sides count as swapped in a case if this share of a pair's voxels is taken for the other.
SWAPPED_SHARE = 0.1
SIDES = ("left", "lt", "l", "right", "rt", "r")
# Of all that the loss has fallen, the share in its last quarter that shows a run to be unfinished.
LATE_FALL_SHARE = 0.03
LEAST_STEPS = 40
# A class under this Dice gets a cause, if it is in fewer training cases or fewer voxels across than these.
POOR_DICE, FEW_CASES, FEW_VOXELS = 0.7, 20, 4
MOST_NAMES = 4
WIDER_VIEW = "a larger --patch_size, so that the network sees where in the body it is"

Dice = Mapping[str, Mapping[str, float | None]]  # by case and class


@dataclass
class Finding:
    kind: str
    classes: list[str]
    text: str
    remedy: str


def log(found: Sequence[Finding]) -> None:
    for finding in found:
        logger.info("%s %s", finding.text, finding.remedy)


def of_cases(cases: Sequence[Case], plan: Plan, options: Options) -> list[Finding]:
    """`cases` are in the order of their names."""
    if not (cases and plan.labels):
        return []
    swaps = list(_swapped_sides(cases, plan))
    explained = {name for finding in swaps for name in finding.classes}
    others = [name for name in plan.labels.classes if name not in explained]
    are_regions = bool(plan.labels.paint)
    return [*swaps, *_never_found(cases, others), *_false_parts(cases, others, are_regions, options.largest_component)]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


def _side_of(name: str) -> tuple[str, list[str]]:
    """The first letters of the words in a name that say a side, and its other words."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower().split()
    return "".join(word[0] for word in words if word in SIDES), [word for word in words if word not in SIDES]


def _are_mirrored(first: Case, second: Case) -> bool:
    """Alike in volume and extent, and about as far to the left of the image's middle as to the right."""
    (here, size), (there, other_size) = first["box"], second["box"]
    ratios = np.divide([first["true"], *size], [second["true"], *other_size])
    gap = math.dist(here, np.multiply(there, [-1, 1, 1]))
    return bool(np.all((ratios > 2 / 3) & (ratios < 3 / 2)) and 3 * gap < abs(here[0] - there[0]))


def _are_sides(pair: Sequence[str], cases: Sequence[Case]) -> bool:
    """Names that say a side must differ in nothing else. Other classes must be mirror images in most cases."""
    (side, rest), (other_side, other_rest) = map(_side_of, pair)
    if side or other_side:
        return {side, other_side} == {"l", "r"} and rest == other_rest
    both = ([case["classes"].get(name, {}) for name in pair] for case in cases)
    votes = [_are_mirrored(first, second) for first, second in both if first.get("true") and second.get("true")]
    return 2 * sum(votes) > len(votes)


def _swapped_sides(cases: Sequence[Case], plan: Plan) -> Iterator[Finding]:
    shares: dict[tuple[str, ...], dict[str, float]] = {}
    for case in cases:
        classes, taken = case["classes"], Counter[tuple[str, ...]]()
        for name, own in classes.items():
            taken.update({tuple(sorted([name, other])): voxels for other, voxels in own["taken_for"].items()})
        for pair, voxels in taken.items():
            if (share := voxels / sum(classes[name]["true"] for name in pair if name in classes)) >= SWAPPED_SHARE:
                shares.setdefault(pair, {})[case["name"]] = share
    unmirrored = [axis for axis in plan.mirror_axes if plan.orientation[axis] not in "RL"]
    for pair, by_case in sorted(shares.items()):
        if not _are_sides(pair, cases):
            continue
        worst = max(by_case, key=by_case.__getitem__)
        text = f"Sides are swapped: {pair[0]} and {pair[1]} are taken for each other in {len(by_case)} of "
        text += f"{counted(len(cases), 'case')}, most in {worst} ({by_case[worst]:.0%} of their voxels)."
        if len(unmirrored) < len(plan.mirror_axes):
            axes = ",".join(map(str, unmirrored)) or "none"
            remedy = f"Training mirrors left to right, so train anew with --mirror_axes {axes}."
        else:
            remedy = f"Check the sides of the labels with `rankwise preview`. If they are right, try {WIDER_VIEW}."
        yield Finding("swapped_sides", list(pair), text, remedy)


def _never_found(cases: Sequence[Case], classes: Sequence[str]) -> Iterator[Finding]:
    lost, told = [], []
    for name in classes:
        having = [own for case in cases if (own := case["classes"].get(name)) and own["true"]]
        if having and all(own["both"] < FOUND_SHARE * own["true"] for own in having):
            taken = sum((Counter(own["taken_for"]) for own in having), Counter())
            half = sum(own["true"] for own in having) / 2
            rival = next((f"; mostly taken for {other}" for other, voxels in taken.items() if voxels > half), "")
            lost.append(name)
            told.append(f"{name} (labelled in {counted(len(having), 'case')}{rival})")
    if lost:
        remedy = (
            "Try more --epochs. `rankwise check` says whether a class is rare, or too small for the planned spacing."
        )
        yield Finding("never_found", lost, f"Never found: {_listed(told)}.", remedy)


def _summary(dice: Dice) -> dict[str, float]:
    """Each class's mean, and under the empty name the mean of those."""
    rows = [{"case": case, "class": name, "dice": value} for case, own in dice.items() for name, value in own.items()]
    summary = scores.summarise(rows)
    return {name: value or 0.0 for name, value in {**summary["dice"], "": summary["mean_dice"]}.items()}


def _dice(cases: Sequence[Case], largest: Sequence[str] = ()) -> Dice:
    """After keeping the `largest` components of classes that do not overlap."""
    dice = {case["name"]: {name: own["dice"] for name, own in case["classes"].items()} for case in cases}
    for case in cases:
        for name in largest:
            dice[case["name"]] |= case["largest"].get(name, {})
    return dice


def _best_choice(cases: Sequence[Case], are_regions: bool) -> list[str]:
    """The `largest_component` that gains most, of those whose result is known exactly."""
    before, names = _summary(_dice(cases)), list(cases[0]["largest"])
    after = {name: _summary(_dice(cases, [name])) for name in names if any(case["largest"][name] for case in cases)}
    choices = [[name] for name in after]
    if not are_regions:
        gains = {name: own.get(name, 0) - before.get(name, 0) for name, own in after.items() if name != FOREGROUND}
        choices.append([name for name, gain in gains.items() if gain > NOTABLE_DICE / 10])
    return max(choices, key=lambda choice: _summary(_dice(cases, choice))[""], default=[])


def _harm(before: Dice, after: Dice) -> str:
    """A sentence on the cases that lose, as where the largest component is a false one."""
    means = {case: [_summary({case: dice[case]})[""] for dice in (before, after)] for case in before}
    losses = {case: old - new for case, (old, new) in means.items() if old - new >= NOTABLE_DICE}
    if not losses:
        return ""
    worst = max(losses, key=losses.__getitem__)
    old, new = means[worst]
    return f" It would harm {counted(len(losses), 'case')}, most of all {worst}: from {old:.3f} to {new:.3f}."


def _false_parts(
    cases: Sequence[Case], classes: Sequence[str], are_regions: bool, already: Sequence[str] | None
) -> Iterator[Finding]:
    shares, parts = {}, 0
    for name in classes:
        every = [own for case in cases if (own := case["classes"].get(name)) and own["predicted"]]
        # A share of the predicted voxels costs about half as much Dice.
        if every and (share := statistics.fmean(o["far_voxels"] / o["predicted"] for o in every)) >= 2 * NOTABLE_DICE:
            shares[name], parts = share, parts + sum(own["far_parts"] for own in every)
    before, choice = _dice(cases), _best_choice(cases, are_regions)
    after = _dice(cases, choice)
    old, new = _summary(before)[""], _summary(after)[""]
    helps = new - old >= NOTABLE_DICE
    if not (shares or helps):
        return
    text = "Predictions have stray components."
    if shares:
        told = [f"{shares[name]:.0%} of {name}" for name in sorted(shares, key=shares.__getitem__, reverse=True)]
        text = f"False positives lie far from the label: {parts / len(cases):.3g} components a case are over "
        text += f"{FAR_MM:g} mm from it, and hold {_listed(told)}."
    if helps:
        flag = shlex.join(["--largest_component", as_list([*(already or ()), *choice])])
        remedy = f"Predicting with {flag} would raise mean Dice here from {old:.3f} to {new:.3f}.{_harm(before, after)}"
        remedy += f" To mend the cause, try {WIDER_VIEW}, or more --epochs."
    else:
        remedy = f"largest_component would gain under {NOTABLE_DICE:g} mean Dice. Try {WIDER_VIEW}, or more --epochs."
    yield Finding("false_positives", list(shares), text, remedy)


def of_curves(run: Run, epochs: int) -> list[Finding]:
    """For a run at its end. With just one validation, its training loss must tell."""
    dice = [(record["mean_dice"], record["epoch"]) for record in run.validations if record.get("mean_dice") is not None]
    losses = [step["loss"] for step in run.steps if step["loss"] is not None]
    text = _rising_dice(dice) if len(dice) > 1 else _falling_loss(losses)
    if text:
        remedy = f"The same command with --epochs {2 * epochs} trains on from here."
        return [Finding("still_rising", [], text, remedy)]
    if dice and (best := max(dice))[0] - dice[-1][0] >= 2 * NOTABLE_DICE and _has_fallen(run.steps, best[1]):
        text = f"The model overfits: mean Dice fell from {best[0]:.3f} after epoch {best[1]} to {dice[-1][0]:.3f}, "
        text += "while the training loss went on falling."
        remedy = "model.pt has the best epoch. Label more cases, add --extra_transforms, or train for less time."
        return [Finding("overfitting", [], text, remedy)]
    return []


def _has_fallen(steps: Sequence[Mapping[str, Any]], epoch: int) -> bool:
    """Whether the last epoch's loss is lower than this one's."""
    then, now = (
        [s["loss"] for s in steps if s["epoch"] == at and s["loss"] is not None] for at in (epoch, steps[-1]["epoch"])
    )
    return bool(then and now and statistics.fmean(now) < statistics.fmean(then))


def of_classes(dice: Mapping[str, float | None], records: Sequence[Record], plan: Plan) -> Iterator[Finding]:
    """Why a class with a poor `dice` may be hard to learn from the training cases' `records`."""
    assert plan.labels is not None
    axes = ["RLAPSI".index(code) // 2 for code in ("RAS" if plan.is_as_stored else plan.orientation)]
    small, few = {}, {}
    for name, values in plan.labels.classes.items():
        having = [record for record in records if {*values} & {*(record.label_values or ())}]
        if (score := dice.get(name)) is None or score >= POOR_DICE or not having:
            continue
        if len(having) < FEW_CASES:
            few[name] = f"{name} (Dice {score:.2f}) is in {len(having)}"
        own, thickness = quick.median_spacing(having)[axes], quick.thinnest_mm(having, values)[axes]
        planned = np.array([side or usual for side, usual in zip(plan.spacing or own, own, strict=True)])
        if (across := (thickness / planned)[planned > 1.1 * own]).size and across.min() < FEW_VOXELS:
            small[name] = f"{name} (Dice {score:.2f}) is {across.min():.1f} voxels across"
    if small:
        text = f"Too small at the spacing {plan.spacing_text}, which is coarser than the scans': "
        text += f"{_listed([*small.values()])}."
        remedy = "More --minutes buy a finer spacing; so does --quick_plan false, or a --plan with your own."
        yield Finding("too_small", list(small), text, remedy)
    if few:
        text = f"Too few cases: {_listed([*few.values()])} of {counted(len(records), 'training case')}."
        yield Finding("too_few_cases", list(few), text, "Label more, or start from a like model with --pretrained.")


def _rising_dice(dice: Sequence[tuple[float, int]]) -> str | None:
    """Against the best of the first three quarters, since validations that follow closely differ little."""
    last, end = dice[-1]
    earlier, epoch = max([own for own in dice if own[1] <= 0.75 * end] or dice[:1])
    if last - earlier < NOTABLE_DICE or last < max(dice)[0] - NOTABLE_DICE:
        return None
    return f"Mean Dice was still rising: from {earlier:.3f} after epoch {epoch} to {last:.3f} after epoch {end}."


def _falling_loss(losses: Sequence[float]) -> str | None:
    if len(losses) < LEAST_STEPS:
        return None
    start, (third, last) = np.mean(losses[: len(losses) // 20]), np.array_split(losses, 4)[2:]
    fall, noise = third.mean() - last.mean(), math.sqrt((third.var() + last.var()) / len(last))
    if fall <= max(3 * noise, LATE_FALL_SHARE * (start - last.mean())):
        return None
    means = f"from {third.mean():.3f} in the run's third quarter to {last.mean():.3f} in its last"
    return f"The loss was still falling: {means}."
