"""The chain that takes a case's files to the network's input, the same in training and in prediction."""

import copy
import difflib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from monai.transforms import Compose

from rankwise.core.cache import fingerprint
from rankwise.core.cache.datasets import is_random
from rankwise.errors import UserError
from rankwise.segmentation.plan import chain, storage
from rankwise.segmentation.plan.build import build_transform
from rankwise.segmentation.plan.plan import Plan
from rankwise.segmentation.predict.steps import Step, TrainingStep, name_of
from rankwise.segmentation.transforms.preprocess import Compactd, CropToNonzerod, LoadCased, Normalized, Resampled

logger = logging.getLogger(__name__)

OWN = (LoadCased, CropToNonzerod, Normalized, Resampled, Compactd)


class Preprocessing(Compose):
    """A `Compose` that follows the plan, and in which MONAI's spatial transforms are undone on the way back.

    While `transforms` are the bundle's own, the chain that the plan records runs instead. Edited ones take effect, with
    a warning if the plan's differ. `options` are those of `Compose`.
    """

    def __init__(self, transforms: Sequence[Callable] | Callable, plan: Plan, **options: Any) -> None:
        self.plan, self.steps = plan, list(flattened(transforms))
        fixed = next((index for index, step in enumerate(self.steps) if is_random(step)), len(self.steps))
        self.chain = _stock_chain(self.steps[:fixed], plan)  # the steps as data, where that is known without a config
        if plan.chain and plan.chain != self.chain:
            if self.chain:
                self.steps[:fixed] = [build_transform(spec, plan) for spec in plan.chain]
                self.chain = plan.chain
            else:
                self._compare_with(plan.chain)
        for step in self.steps:
            if isinstance(step, LoadCased):  # however the config has built it
                step.unitless_spacing = plan.usual_raw_spacing
                step.turns_unoriented = not storage.ignores_orientation(plan)
        super().__init__(list(_adapted(self.steps)), **options)

    @classmethod
    def of(cls, plan: Plan) -> "Preprocessing":
        """The chain that a model was trained with, from its plan alone."""
        if not (specs := plan.chain or chain.stock(plan.bundle)):
            raise UserError(f"The plan has no chain of preprocessing. Predict with {plan.bundle}'s inference.json.")
        preprocessing = cls([build_transform(spec, plan) for spec in specs], plan)
        preprocessing.refuse_random()
        return preprocessing

    @classmethod
    def around(cls, transform: Compose, plan: Plan) -> "Preprocessing":
        return transform if isinstance(transform, cls) else cls(transform, plan, log_stats=transform.log_stats)

    def _compare_with(self, specs: chain.Chain) -> None:
        ours = [step for step in self.steps if not is_random(step)]
        theirs = [_built(spec, self.plan) for spec in specs]
        planned = _states([step for step in theirs if not isinstance(step, UserError)])
        spare = [step for step, state in zip(ours, _states(ours), strict=True) if state not in planned]
        for index, error in enumerate(theirs):
            if isinstance(error, UserError):  # only the config can supply it, and only its class can be compared
                if not (name := specs[index].get("_target_", "").rpartition(".")[2]):
                    return  # a bare expression, which may stand for any number of steps
                if name not in (names := [name_of(step) for step in spare]):
                    raise error
                theirs[index] = spare.pop(names.index(name))
        if found := _difference(ours, theirs):
            logger.warning("The config's preprocessing takes effect, though unlike the plan's it %s.", found)
        else:
            self.chain = specs

    def refuse_random(self) -> None:
        if names := [name_of(step) for step in self.steps if is_random(step)]:
            raise UserError(
                f"preprocessing is cached and repeated in prediction, so it cannot hold {names[0]}, which is random or "
                "no MONAI Transform. Put augmentation in extra_transforms or train#preprocessing. Wrap a fixed "
                "function in Lambdad, or derive its class from monai.transforms.Transform."
            )

    def recorded(self, describe: chain.Describe, training: "Preprocessing | None" = None) -> chain.Chain:
        """The chain for the plan. `describe` gives a transform's config; `training` is what training samples get."""
        if training and (found := _difference([step for step in training.steps if not is_random(step)], self.steps)):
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
    elif type(transform).__call__ is Compose.__call__:  # not `OneOf` and its kin
        yield from flattened(transform.transforms)
    else:
        yield transform.transform if isinstance(transform, Step) else transform


def _adapted(steps: Sequence[Callable]) -> Iterator[Callable]:
    kind, compact = Step, None
    for step in steps:
        kind = TrainingStep if is_random(step) else kind
        yield step if type(step) in OWN and not compact else kind(step, compact)
        compact = step if isinstance(step, Compactd) else compact


def _stock_chain(steps: Sequence[Callable], plan: Plan) -> chain.Chain | None:
    """The chain that the plan's bundle comes with, if `steps` are that. A renamed copy may be of any bundle."""
    for bundle in [plan.bundle] if chain.stock(plan.bundle) else ["dynunet_ddp", "swin_unetr_btcv"]:
        specs = chain.stock(bundle) or []
        if not _difference(steps, [build_transform(spec, plan) for spec in specs]):
            return specs
    return None


def _states(steps: Sequence[Callable]) -> list[str]:
    states = [name_of(step) for step in steps]
    for index, step in enumerate(steps):
        if isinstance(step, LoadCased):
            step = copy.copy(step)
            step.unitless_spacing, step.turns_unoriented = None, True
        with suppress(fingerprint.NoFingerprint):
            states[index] = fingerprint.of_transforms(step)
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
