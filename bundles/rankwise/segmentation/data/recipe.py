"""How a study's series become a model's channels. `convert` records it, plans keep it, prediction repeats it."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import schema
from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.segmentation.data import choosing, grids
from rankwise.segmentation.data.choosing import Scan
from rankwise.segmentation.data.images import Image, Volume
from rankwise.segmentation.data.listing import CHANNEL_NUMBER, Listing
from rankwise.wording import counted

logger = logging.getLogger(__name__)

AIR_HU = -1024.0
MODALITIES = ("CT", "MR", "NM", "PT", "US")


def outside_of(channel: str) -> float:
    return AIR_HU if channel == "CT" else 0.0


@dataclass(frozen=True)
class Rule:
    """`series` is part of a description. `usual` are the kinds of description that several training patients had.

    `outside` is the channel's value where it does not cover the grid. `never` are the kinds that were there to be
    chosen in several training patients, and were chosen in none, such as a PET without attenuation correction.
    """

    modality: str = ""
    series: str = ""
    usual: list[str] = field(default_factory=list)
    outside: float = 0.0
    never: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        words = [self.series] if self.series else self.usual if self.modality == "MR" or self.never else []
        return f"{self.modality} {' or '.join(map(repr, words))}".strip() or "series"

    def among(self, images: Sequence[Scan]) -> list[Scan]:
        """An MR's modality says too little: the usual description is a must there, and else only a preference."""
        found = [one for one in images if self.modality in ("", one.modality)]
        found = [one for one in found if choosing.kind_of(one) not in self.never]
        found = choosing.described(self.series, found) if self.series else found
        usual = [one for one in found if choosing.kind_of(one) in self.usual]
        return usual if usual or (self.usual and self.modality == "MR" and not self.series) else found


@dataclass(frozen=True)
class Recipe:
    """`grid` is the series that the labels were on: the number of a channel, or the rule for one that is none."""

    channels: list[Rule]
    grid: int | Rule = 0

    @classmethod
    def from_json(cls, content: Any, source: object) -> "Recipe":
        schema.validate(content, "dicom", source)
        channels, grid = [Rule(**rule) for rule in content["channels"]], content["grid"]
        if not isinstance(grid, dict) and grid >= len(channels):
            raise UserError(f"In {source}, the grid is channel {grid}, of {len(channels)}. Count them from 0.")
        return cls(channels, Rule(**grid) if isinstance(grid, dict) else int(grid))

    def cases(self, own: Sequence[Scan], others: Sequence[Scan] = ()) -> list[tuple[Scan, list[Scan]]]:
        """The grid and the channels of each phase of a study. `others` are the rest of its patient's series."""
        first = self.grid if isinstance(self.grid, int) else 0
        leads, found = self.channels[first].among(own), []
        kinds = {(one.modality, choosing.kind_of(one)) for one in leads}
        if len(kinds) > 1 and not {kind for _, kind in kinds} <= {*self.channels[first].usual}:
            choosing.only(leads, f"its {self.channels[first]}")

        def beside(lead: Scan, rule: Rule) -> Scan:
            if not (rule.among(own) or rule.among(others)):
                raise UserError(f"it has no {rule}, but {', '.join(map(str, own))}. Add that, or see --series.")
            return choosing.beside(lead, rule.among(own), rule.among(others), f"its {rule}")

        for lead in leads:
            channels = [lead if index == first else beside(lead, rule) for index, rule in enumerate(self.channels)]
            if len(set(channels)) < len(channels):
                raise UserError(f"one series would be two channels: {channels}. Choose with --series.")
            grid = beside(lead, self.grid) if isinstance(self.grid, Rule) and self.grid.among(own) else lead
            found.append((grid, channels))
        return found

    def on_grid(self, grid: Image, channels: Sequence[Image]) -> list[Any]:
        return [Channel(image, grid, rule.outside) for image, rule in zip(channels, self.channels, strict=True)]


@dataclass(eq=False, repr=False)
class Channel(Image):
    """A series on the `grid` of another, in the place of a path."""

    series: Image
    grid: Any
    outside: float

    def __repr__(self) -> str:
        return f"{self.series} in {self.series.files[0].parent}"

    @property
    def files(self) -> list[Path]:
        return [*self.series.files, *self.grid.files]

    def read(self) -> Volume:
        grid = Volume(np.broadcast_to(np.uint8(0), (1, *self.grid.shape)), self.grid.affine)
        if (array := grids.as_stored(volume := self.series.read(), grid)) is None:
            array, covered = grids.resampled(volume, grid, self.outside)
            if not covered.any():
                raise UserError(f"{self} lies wholly outside {self.grid}. Register it first.")
            if covered.mean() < 0.5:
                logger.warning("%s covers under half of %s.", self, self.grid)
        return Volume(array[None], grid.affine.astype(np.float32).astype(float))  # as a converted file holds it


def for_plan(listing: Listing) -> dict[str, Any] | None:
    """The dataset's recipe, in the order in which its channels are trained on. None unless convert wrote those."""
    if not (content := listing.description.get("dicom")):
        return None
    recipe, case = Recipe.from_json(content, "The entry dicom of dataset.json"), listing.cases[0]
    order = [int(found[1]) if (found := CHANNEL_NUMBER.search(stem(path))) else -1 for path in case.image]
    if sorted(order) != list(range(len(recipe.channels))):
        return None
    order = [order[index] for index in case.channels or range(len(order))]
    grid = order.index(recipe.grid) if isinstance(recipe.grid, int) else recipe.grid
    return asdict(Recipe([recipe.channels[index] for index in order], grid))


def for_prediction(stored: Any, channels: Sequence[str], series: Sequence[str] | None) -> Recipe | None:
    """The plan's, in which the user's terms, one for each channel, replace those of the training data."""
    recipe = Recipe.from_json(stored, "The entry dicom of plan.json") if stored else None
    for count in (len(series or channels), len(recipe.channels if recipe else channels)):
        if count != len(channels):
            terms = counted(count, "series is", "series are")
            raise UserError(f"{terms} named, but the model's channels are {list(channels)}. Name one for each.")
    if not series:
        return recipe
    recipe, rules = recipe or Recipe([Rule(outside=outside_of(name)) for name in channels]), []
    for term, rule in zip(series, recipe.channels, strict=True):
        modality = choosing.modality_named(term, {*MODALITIES, rule.modality})
        rules.append(Rule(modality or rule.modality, "" if modality else term, [], rule.outside))
    return replace(recipe, channels=rules)
