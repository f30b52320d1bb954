"""Making one case: its channels on the labelled grid, and its structures in one label map."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.grids import as_stored, empty_mask, resampled
from rankwise.segmentation.data.images import Image, Volume
from rankwise.segmentation.data.recipe import AIR_HU, outside_of
from rankwise_tools.convert import grids
from rankwise_tools.convert.classes import Classes, folded
from rankwise_tools.convert.model import Annotation, Choice, Masks, listed
from rankwise_tools.convert.references import masks_of

NESTED_SHARE = 0.9  # of a structure, within a larger one: a lung's contour may poke out of the body's


@dataclass
class Outcome:
    """Each drawn class's `voxels`, as drawn. An overlap is the class that gets it, the other, and the voxels."""

    voxels: dict[str, int] = field(default_factory=dict)
    overlaps: list[tuple[str, str, int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def left(self, name: str) -> int:
        """The voxels that a class has kept."""
        return self.voxels[name] - sum(count for _, lower, count in self.overlaps if lower == name)


class Merger:
    """With `unite`, different drawings of one structure are joined instead of being an error."""

    def __init__(self, choice: Choice, classes: Classes, channels: Sequence[str], unite: bool) -> None:
        self.choice, self.classes, self.names, self.unite = choice, classes, channels, unite
        self.outcome = Outcome()
        self.read = cache(lambda image: image.read())
        self.labelled = choice.labelled or self._image_under_masks()
        self.grid: Volume = self.read(self.labelled)
        if grids.is_sheared(self.grid.affine):
            self.outcome.notes.append("its slices are tilted. The header's sform holds that, which ITK cannot read.")

    def _image_under_masks(self) -> Image:
        """The image that has the masks' grid, a channel if possible; else one that they are cropped from."""
        channels, own = self.choice.channels, self.choice.annotations[0].grid()
        images = list(dict.fromkeys([*channels, *self.choice.examination.images]))
        if own is None or len(images) == 1:
            return channels[0]
        cropped_from = []
        for image in images:
            try:
                volume = self.read(image)
            except UserError:
                if image in channels:
                    raise
                continue  # nobody asked for it
            if as_stored(own.in_unit_of(volume), volume) is not None:
                return image
            if grids.shares_lattice(own.in_unit_of(volume).affine, volume):
                cropped_from.append(image)
        return cropped_from[0] if cropped_from else channels[0]

    def channel(self, index: int) -> np.ndarray:
        image, name, notes = self.choice.channels[index], self.names[index], self.outcome.notes
        if image.frame and self.labelled.frame and image.frame != self.labelled.frame:
            raise UserError(f"{image} is in another frame of reference than {self.labelled}. Register it first.")
        volume = self.read(image)
        if (array := as_stored(volume, self.grid)) is None:
            array, covered = resampled(volume, self.grid, outside_of(name))
            if not covered.any():
                raise UserError(f"{image} lies wholly outside the labelled {self.labelled}. Register it first.")
            notes.append(f"{name} is resampled onto the labelled grid.")
            if covered.mean() < 0.5:
                notes.append(f"{name} covers under half of the labelled grid.")
        if name != "CT" and not image.modality and array.min() < AIR_HU / 2:
            notes.append(f"{name} has values like air in CT. If it is CT, convert with --modality CT.")
        return array

    def _open(self, annotation: Annotation) -> Masks:
        notes = self.outcome.notes
        if not annotation.on or self.labelled in annotation.on:
            return masks_of(annotation, self.labelled, self.grid, notes)
        image = next(image for image in self.choice.channels if image in annotation.on)
        masks, affine = masks_of(annotation, image, self.read(image), notes), self.read(image).affine
        return lambda index: grids.placed(
            Volume(masks(index)[None], affine), self.grid, annotation.names[index], annotation.path, notes
        )

    def _drawings(self) -> dict[int, dict[str, dict[Annotation, list[int]]]]:
        """By class, then by name, then by file: the places of the structures in that file."""
        found: dict[int, dict[str, dict[Annotation, list[int]]]] = defaultdict(lambda: defaultdict(dict))
        for annotation in self.choice.annotations:
            for index, name in enumerate(annotation.names):
                if self.classes.wants(name):
                    found[self.classes.value(name)][folded(name)].setdefault(annotation, []).append(index)
        return found

    def label(self) -> np.ndarray:
        label, outcome, drawings = np.zeros(self.grid.shape, np.uint8, order="F"), self.outcome, self._drawings()
        last_use = {one: value for value in sorted(drawings) for files in drawings[value].values() for one in files}
        opened: dict[Annotation, Masks] = {}
        for value in sorted(drawings):
            name, mask = self.classes.names[value - 1], empty_mask(self.grid)
            for files in drawings[value].values():
                first = None
                for annotation, places in files.items():
                    if annotation not in opened:
                        opened[annotation] = self._open(annotation)
                    own = opened[annotation](places[0])
                    for place in places[1:]:
                        outcome.notes.append(f"{name} is drawn several times in one file. The drawings are joined.")
                        own = own | opened[annotation](place)
                    if first is not None and not self.unite and not np.array_equal(first, own):
                        raise UserError(
                            f"{name} is ambiguous: it is drawn differently in {listed(one.path for one in files)}. "
                            "Choose with --annotations, by part of a path or description, or pass --unite."
                        )
                    first = own
                    mask |= own
            opened = {one: masks for one, masks in opened.items() if last_use[one] > value}
            self._paint(label, mask, value)
        for name, voxels in outcome.voxels.items():
            if not voxels:
                outcome.notes.append(f"{name} is there but empty, so it counts as absent and not as undrawn.")
            elif not outcome.left(name):
                others = listed(upper for upper, lower, _ in outcome.overlaps if lower == name)
                raise UserError(
                    f"{name} is wholly covered by {others}, and a voxel has one class. In --classes, put it after "
                    "them, or leave one out."
                )
        return label

    def _paint(self, label: np.ndarray, mask: np.ndarray, value: int) -> None:
        """Over earlier classes. Where nobody has chosen their order, one that lies inside this one stays."""
        names, outcome = self.classes.names, self.outcome
        under = np.bincount(label.T[mask.T], minlength=1)
        outcome.voxels[name := names[value - 1]] = size = int(under.sum())
        for earlier in np.flatnonzero(under[1:]) + 1:
            other, shared = names[earlier - 1], int(under[earlier])
            is_inside = not self.classes.asked and outcome.voxels[other] < size
            if is_inside and shared >= NESTED_SHARE * outcome.left(other):
                mask &= label != earlier
                outcome.overlaps.append((other, name, shared))
            else:
                outcome.overlaps.append((name, other, shared))
        np.copyto(label, np.uint8(value), where=mask)
