"""Images and masks in NIfTI, NRRD and MetaImage files, which name neither a patient nor a frame of reference."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from rankwise.errors import UserError
from rankwise.filenames import companions
from rankwise.limits import MOST_CLASSES
from rankwise.segmentation.data.grids import as_stored
from rankwise.segmentation.data.images import Image, Volume, label_values, read_label, read_volume
from rankwise_tools.convert import grids, slicer
from rankwise_tools.convert.model import Annotation, Examination, Masks, unless_lost

MODALITIES = {"CT": r"cta?|cbct", "PT": r"pe?t|suv", "MR": r"mri?|t[12](?:w|c|n|f|ce|gd)?|flair|adc|dwi"}
MOST_MASK_VALUES = 32  # no scan has so few
FLAT_SHARE = 0.3


def modality_in(name: str) -> str:
    """The one modality that a name has as a word, as in `ct`, `MR_T1` and `CTChest`. In `pt_01`, pt is the patient."""
    words = re.split(r"[\W_]+|(?<=[A-Z])(?=[A-Z][a-z])", re.sub(r"(?i)(?<![a-z])pt[\W_]?\d", "", name))
    found = {kind for kind, spelt in MODALITIES.items() for word in words if re.fullmatch(spelt, word, re.I)}
    return found.pop() if len(found) == 1 else ""


@dataclass(eq=False)
class ImageFile(Image):
    path: Path
    description: str = ""
    modality: str = ""

    def __str__(self) -> str:
        return self.description or self.path.name

    @property
    def files(self) -> list[Path]:
        return companions(self.path)

    def read(self) -> Volume:
        volume = read_volume(self.path)
        if len(volume.array) > 1:
            raise UserError(f"{self.path} holds {len(volume.array)} volumes. Save each as a file, or see --series.")
        return volume


@dataclass(eq=False)
class MaskFile(Annotation):
    """One structure, which is all that is not 0; or with `values`, a label map that has one for each name."""

    values: list[int] = field(default_factory=list)

    @cached_property
    def _volume(self) -> Volume:
        return read_label(self.path)

    def grid(self) -> Volume:
        return self._volume

    def open(self, image: Image, grid: Volume, notes: list[str]) -> Masks:
        volume = self._volume.in_unit_of(grid)
        del self._volume  # a case may have a hundred such files
        if not self.values and len(found := [value for value in label_values(volume.array) if value]) > 1:
            raise UserError(
                f"{self.path} is taken for the mask of {self.names[0]}, but holds the values {found[:10]}. Save one "
                "file for each structure. A label map is read if it is called label, seg or mask."
            )
        is_misplaced = volume.shape == grid.shape and as_stored(volume, grid) is None
        if is_misplaced:
            raise UserError(
                f"{self.path} has its image's shape, but lies elsewhere: {volume.describe_grid()}, against "
                f"{grid.describe_grid()}. Correct its header."
            )

        def mask(index: int) -> np.ndarray:
            voxels = volume.array == self.values[index] if self.values else volume.array != 0
            placed = grids.placed(Volume(voxels, volume.affine), grid, self.names[index], self.path, notes)
            return unless_lost(placed, voxels.any(), self.names[index], self.path)

        return mask


def kind_by_content(path: Path) -> str:
    """`image`, `mask` or `map`."""
    array = read_volume(path).array
    sample = array[:, ::4, ::4, ::2]
    # A map of a hundred organs has few borders, where a scan changes from voxel to voxel.
    is_flat = np.count_nonzero(np.diff(array[..., ::4], axis=1)) < FLAT_SHARE * np.count_nonzero(array[..., ::4])
    most = MOST_CLASSES + 1 if is_flat else MOST_MASK_VALUES
    if len(np.unique(sample)) > most:
        return "image"
    values = label_values(array)
    if len(values) > most or not all(value >= 0 and float(value).is_integer() for value in values):
        return "image"
    return "map" if len(values) > 2 else "mask"


def annotation_at(path: Path, name: str, value_names: Mapping[int, str] | None = None) -> Annotation:
    """Slicer's names come before `name`. With neither, the file is read as a label map."""
    if segmentation := slicer.segmentation_at(path):
        return segmentation
    if name:
        return MaskFile(path, [name])
    values = sorted({*label_values(read_label(path).array), *(value_names or ())} - {0})
    if len(values) > MOST_CLASSES:
        raise UserError(f"{path} is taken for a label map, but has {len(values)} values. If it is an image, rename it.")
    return LabelMap(path, [(value_names or {}).get(value, f"label_{value}") for value in values], values=values)


class LabelMap(MaskFile):
    """A file with a value for each structure."""


def complete_label_maps(examinations: Sequence[Examination]) -> None:
    """A label map speaks for every value that the others have: what it lacks is absent, and not undrawn."""
    maps = [one for examination in examinations for one in examination.annotations if isinstance(one, LabelMap)]
    unnamed = [one for one in maps if all(n == f"label_{v}" for n, v in zip(one.names, one.values, strict=True))]
    values = sorted({value for one in unnamed for value in one.values})
    for one in unnamed:
        one.values, one.names = values, [f"label_{value}" for value in values]
