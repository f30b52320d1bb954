"""The chain that takes a case's files to the network's input, the same in training and in prediction."""

import copy
import difflib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from monai.transforms import CastToTyped, Compose, EnsureChannelFirstd, EnsureTyped, LoadImaged, ToTensord, Transform

from rankwise.core.cache import fingerprint
from rankwise.core.cache.datasets import is_random
from rankwise.errors import UserError
from rankwise.segmentation.plan import chain, storage
from rankwise.segmentation.plan.build import build_transform
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.predict import reader
from rankwise.segmentation.predict.steps import Step, TrainingStep, is_spatial, name_of
from rankwise.segmentation.transforms.preprocess import Compactd, CropToNonzerod, LoadCased, Normalized, Resampled

logger = logging.getLogger(__name__)

OWN = (LoadCased, CropToNonzerod, Normalized, Resampled, Compactd)
# Like cropping and padding, these leave each voxel as the network knows it.
NEUTRAL = (EnsureChannelFirstd, EnsureTyped, ToTensord, CastToTyped, CropToNonzerod, Compactd)


class PlannedStep(Transform):
    """Stands in `Preprocessing` for a step of the plan's chain, whatever that is. `changes` replace its arguments.

    Args:
        and_later: for the rest of the chain too. Steps that follow take the place of those that training added.
    """

    def __init__(self, index: int, and_later: bool = False, **changes: Any) -> None:
        self.index, self.and_later, self.changes = index, and_later, changes

    def __call__(self, data: Any) -> Any:
        raise UserError("rankwise.PlannedStep works only among the transforms of rankwise.Preprocessing.")

    def built(self, specs: chain.Chain, plan: Plan) -> list[Callable]:
        own = specs[self.index : None if self.and_later else self.index + 1]
        if self.changes and not own:
            raise UserError(f"The plan's chain has no step {self.index}, so {min(self.changes)} would do nothing.")
        return [build_transform(spec if at else spec | self.changes, plan) for at, spec in enumerate(own)]


def _filled_in(steps: Sequence[Callable], specs: chain.Chain, plan: Plan) -> Iterator[Callable]:
    last = next((at for at, step in enumerate(steps) if isinstance(step, PlannedStep) and step.and_later), len(steps))
    targets, added = [str(spec.get("_target_")) for spec in specs], list(map(name_of, steps[last + 1 :]))
    end = len(specs) - len(added)
    if [target.rpartition(".")[2] for target in targets[end:]] != added:
        end = max((at + 1 for at, target in enumerate(targets) if target.startswith("rankwise.")), default=len(specs))
    for step in steps:
        yield from step.built(specs[:end], plan) if isinstance(step, PlannedStep) else [step]


class Preprocessing(Compose):
    """A `Compose` that follows the plan, and in which MONAI's spatial transforms are undone on the way back.

    While `transforms` are those of the bundle's `train.json` as it came, the chain that the plan records runs instead.
    Edited ones take effect, with a warning if the plan's differ. `options` are those of `Compose`.
    """

    def __init__(self, transforms: Sequence[Callable] | Callable, plan: Plan, **options: Any) -> None:
        self.plan, self.steps = plan, list(flattened(transforms))
        self.chain: chain.Chain | None = None  # the fixed steps as data, where that is known without a config
        fixed = list(itertools.takewhile(lambda step: not is_random(step), self.steps))
        if any(isinstance(step, PlannedStep) for step in fixed):
            if not (specs := plan.chain or chain.stock(plan.bundle)):
                raise UserError(
                    f"The plan has no chain. Give the config the preprocessing of {plan.bundle}'s train.json."
                )
            self.steps[: len(fixed)] = _filled_in(fixed, specs, plan)
            self.chain = self._compared_with(specs)
        elif own := _stock_chain(fixed, plan):
            self.chain = plan.chain or own
            if self.chain != own:
                logger.info("Preprocessing as the model was trained, which its plan records.")
                self.steps[: len(fixed)] = [build_transform(spec, plan) for spec in self.chain]
        elif plan.chain:
            self.chain = self._compared_with(plan.chain)
        super().__init__(list(_adapted(self.steps, plan)), **options)

    @classmethod
    def of(cls, plan: Plan) -> "Preprocessing":
        """The chain that a model was trained with, from its plan alone."""
        preprocessing = cls(PlannedStep(0, and_later=True), plan)
        preprocessing.refuse_random()
        return preprocessing

    @classmethod
    def around(cls, transform: Compose, plan: Plan) -> "Preprocessing":
        return transform if isinstance(transform, cls) else cls(transform, plan, log_stats=transform.log_stats)

    def _compared_with(self, specs: chain.Chain) -> chain.Chain | None:
        """`specs`, if the fixed steps are those."""
        ours = [step for step in self.steps if not is_random(step)]
        theirs = [_built(spec, self.plan) for spec in specs]
        planned = _states([step for step in theirs if not isinstance(step, UserError)])
        spare = [step for step, state in zip(ours, _states(ours), strict=True) if state not in planned]
        for index, error in enumerate(theirs):
            if isinstance(error, UserError):  # only the config can supply it, and only its class can be compared
                if not (name := specs[index].get("_target_", "").rpartition(".")[2]):
                    return None  # a bare expression, which may stand for any number of steps
                if name not in (names := [name_of(step) for step in spare]):
                    raise error
                theirs[index] = spare.pop(names.index(name))
        if found := _difference(ours, theirs):
            logger.warning("The config's preprocessing takes effect, though unlike the plan's it %s.", found)
        return None if found else specs

    def refuse_random(self) -> None:
        if names := [name_of(step) for step in self.steps if is_random(step)]:
            raise UserError(
                f"preprocessing is cached and repeated in prediction, so it cannot hold {names[0]}, which is random or "
                "no MONAI Transform. Put augmentation in extra_transforms or train#preprocessing. Wrap a fixed "
                "function in Lambdad, or derive its class from monai.transforms.Transform."
            )

    @property
    def may_move(self) -> bool:
        """Whether it has one of MONAI's spatial steps."""
        return any(map(is_spatial, self.steps))

    def difference_of(self, other: "Preprocessing") -> str:
        """How its fixed steps differ, as the rest of a sentence. Empty if they do not."""
        return _difference([step for step in other.steps if not is_random(step)], self.steps)

    def _refuse_untrained(self, training: "Preprocessing") -> None:
        trained = _states(training.steps)
        for step, state in zip(self.steps, _states(self.steps), strict=True):
            is_neutral = isinstance(step, NEUTRAL) or type(step).__module__.startswith("monai.transforms.croppad")
            if state not in trained and not is_neutral:
                raise UserError(
                    f"Validation and prediction would apply {name_of(step)} as training does not, so the network would "
                    'get other images than it learned from. Start train#preprocessing with "@preprocessing", or give '
                    "it the steps of validate#preprocessing."
                )

    def recorded(self, describe: chain.Describe, training: "Preprocessing | None" = None) -> chain.Chain:
        """The chain for the plan. `describe` gives a transform's config; `training` is what training samples get."""
        if training and (found := self.difference_of(training)):
            self._refuse_untrained(training)
            logger.warning("Unlike preprocessing, which prediction repeats, train#preprocessing %s.", found)
        specs = self.chain or [
            chain.as_data(describe(step)) or {"_target_": name_of(step), "_opaque_": "it is no `_target_` component"}
            for step in self.steps
        ]
        for spec in specs:
            if isinstance(error := _built(spec, self.plan), UserError):
                logger.warning("%s", error)
        return copy.deepcopy(specs)


def _built(spec: dict[str, Any], plan: Plan) -> Any:
    """The step, or the error that says why the plan alone cannot give it."""
    try:
        return build_transform(spec, plan)
    except UserError as error:
        return error


def flattened(transform: Any) -> Iterator[Callable]:
    if isinstance(transform, list | tuple):
        for inner in transform:
            yield from flattened(inner)
    elif isinstance(transform, Preprocessing):
        yield from transform.steps
    elif type(transform).__call__ is Compose.__call__:  # not `OneOf` and its kin
        yield from flattened(transform.transforms)
    else:
        yield transform.transform if isinstance(transform, Step) else transform


def _adapted(steps: Sequence[Callable], plan: Plan) -> Iterator[Callable]:
    kind, compact, is_zoos = Step, None, reader.is_zoos(steps)
    is_renumbered = bool(plan.labels and plan.labels.values != list(range(len(plan.labels.values))))
    for step in reader.with_own_reader(steps, plan) if is_zoos else steps:
        if isinstance(step, LoadCased):  # however the config has built it
            step.unitless_spacing = plan.usual_raw_spacing
            step.turns_unoriented = not storage.ignores_orientation(plan)
        kind = TrainingStep if is_random(step) else kind
        yield step if type(step) in OWN and not compact else kind(step, compact, is_zoos and is_renumbered)
        compact = step if isinstance(step, Compactd) else compact


def _stock_chain(steps: Sequence[Callable], plan: Plan) -> chain.Chain | None:
    """The chain that the plan's bundle comes with, if `steps` are that. A renamed copy may be of any bundle."""
    for specs in map(chain.stock, [plan.bundle] if plan.bundle in chain.BUNDLES else chain.BUNDLES):
        if specs and not _difference(steps, [_built(spec, plan) for spec in specs]):
            return specs
    return None


def _states(steps: Sequence[Callable]) -> list[str]:
    states = [name_of(step) for step in steps]
    for index, step in enumerate(steps):
        if isinstance(step, LoadCased):
            step = copy.copy(step)
            step.unitless_spacing, step.turns_unoriented = None, True
        with suppress(fingerprint.NoFingerprint):
            states[index] = states[index] if type(step) is LoadImaged else fingerprint.of_transforms(step)
    return states


def _difference(ours: Sequence[Callable], theirs: Sequence[Callable]) -> str:
    """How `ours` differ, as the rest of a sentence. Empty if they do not."""
    parts = []
    for change, *ends in difflib.SequenceMatcher(None, _states(ours), _states(theirs)).get_opcodes():
        added = ", ".join(map(name_of, ours[ends[0] : ends[1]]))
        lost = ", ".join(map(name_of, theirs[ends[2] : ends[3]]))
        if change != "equal" and added == lost:
            parts.append(f"gives {added} other arguments")
        elif change != "equal":
            parts += [f"{verb} {names}" for verb, names in (("adds", added), ("lacks", lost)) if names]
    return " and ".join(parts)
