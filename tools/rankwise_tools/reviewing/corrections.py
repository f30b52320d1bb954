"""Reading a predicted case back: its scan, and its mask as a viewer may have saved it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import owned
from rankwise.errors import UserError
from rankwise.segmentation.data import drafts, headers, images
from rankwise.segmentation.data.drafts import Draft
from rankwise.segmentation.data.grids import as_stored
from rankwise.segmentation.data.images import Image, Volume
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import locate, plain_name
from rankwise.segmentation.data.recipe import Channel
from rankwise.segmentation.report.predictions import labels_of
from rankwise_tools.convert import grids

# What 3D Slicer calls the segments that it makes of a label map's values, and we a value that has no class.
NUMBERED = re.compile(r"(?:segment|label)?(\d+)")
ON_ITS_GRID = "Save it on the grid of its scan."


def folder_of(predictions: Any) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(str(predictions))))
    if not folder.is_dir():
        raise UserError(f"{folder} is no folder. Give the output_dir of an inference.")
    return folder


def painted(labels: Labels) -> dict[str, int]:
    """The value that each class leaves in a mask. A later one lies over an earlier."""
    if labels.paint:
        return {labels.output_names[output]: value for output, value in labels.paint}
    return {name: members[0] for name, members in labels.classes.items()}


@dataclass
class Mask:
    """`array` is on the scan's grid, with the values of `labels`."""

    path: Path
    array: np.ndarray
    labels: Labels
    is_corrected: bool


@dataclass
class Predicted:
    """A case in the `folder` of an inference. If its scan has moved, it is looked for under `places`."""

    folder: Path
    draft: Draft
    places: Sequence[Path] = ()

    def find(self, path: str) -> str:
        found = locate(path, [*self.places, self.folder.parent])
        plain = (str(place / Path(path).name) for place in self.places)
        return next(filter(os.path.exists, (found, *plain)), path)

    @cached_property
    def files(self) -> dict[str, str]:
        """Where each of the scan's files is now."""
        found = {path: self.find(path) for path in self.draft.files}
        if lost := next((path for path in found.values() if not os.path.exists(path)), None):
            raise UserError(f"its scan {lost} is gone. Pass --images with the folder that has the scans now.")
        if drafts.digest_of_files(list(found.values())) != self.draft.content:
            first = next(iter(found.values()))
            raise UserError(f"its scan, {first}, is not the one that was predicted. Restore it, or predict it anew.")
        return found

    def _series(self, described: dict[str, Any]) -> Any:
        images.require_pydicom(described["files"][0])
        from rankwise.segmentation.dicom import index

        headers = [index.read_header(Path(self.files[path])) for path in described["files"]]
        (patient,) = index.patients_in(list(filter(None, headers)), lambda *_: None)
        return next(series for series in patient.series if series.slices[0].frame == described["frame"])

    @cached_property
    def sources(self) -> list[Any]:
        """The `image` of its case."""
        return [
            self.files[one]
            if isinstance(one, str)
            else Channel(self._series(one["series"]), self._series(one["grid"]), one["outside"])
            for one in self.draft.images
        ]

    @property
    def patient_id(self) -> str | None:
        """As its DICOM files have it."""
        if not isinstance(first := self.sources[0], Channel):
            return None
        from rankwise.segmentation.dicom import index

        header = index.read_header(first.files[0])
        return header.patient if header else None

    @cached_property
    def channels(self) -> list[Volume]:
        """In the model's order."""
        return images.read_channels(self.sources, self.draft.order)[0]

    @cached_property
    def saved(self) -> list[Path]:
        """The files that somebody else has written. They need not differ from the prediction in any voxel."""
        return drafts.saved_by_others(self.folder, self.draft)

    def mask(self, labels: Labels | None = None) -> Mask:
        """The corrected one, if there is one. A segment may also have the name of a class of `labels`."""
        if self.draft.is_cine:
            raise UserError(
                "it is a cine scan, and training takes single frames. Save those as files, and predict them."
            )
        if not (paths := self.saved or drafts.masks_of(self.folder, self.draft)[:1]):
            raise UserError(f"{self.folder} has no mask of it. Run inference again.")
        masks = [self._read(path, labels) for path in paths]
        first, *others = [mask for mask in masks if mask.is_corrected] or masks
        if rival := next((other for other in others if not np.array_equal(other.array, first.array)), None):
            raise UserError(f"{first.path} and {rival.path} differ. Move away the one that you do not want.")
        return first

    def _read(self, path: Path, further: Labels | None) -> Mask:
        is_ours = owned.is_ours(path)
        labels = (labels_of(path) if is_ours and path.name.endswith(".nii.gz") else None) or self.draft.labels
        notes: list[str] = []
        array = self._segments(path, labels, further, notes)
        array = self._label_map(path, notes) if array is None else array
        if notes:  # it could not be told from a correction
            raise UserError(f"in {path}, {notes[0]} {ON_ITS_GRID}")
        is_same = is_ours or (
            not labels.unknown(images.label_values(array), path)
            and drafts.digest_of_mask(labels.to_indices(array)) in self.draft.predicted
        )
        return Mask(path, array, labels, not is_same)

    def _grid_under(self, mask: Volume | None, path: Path) -> Volume:
        """The scan's, as the program that saved `mask` has placed it. A header may say two things, or nothing."""
        grid = self.channels[0]
        if not (mask and grid.header and (doubt := headers.doubt_about(grid.header, grid.shape))):
            return grid
        viewed = replace(grid, affine=headers.as_itk_may_place(grid.header, grid.shape))
        if same := next((one for one in (grid, viewed) if as_stored(mask.in_unit_of(one), one) is not None), None):
            return same
        raise UserError(f"{path} must be saved whole and on the grid of its scan, since that {doubt}")

    def _label_map(self, path: Path, notes: list[str]) -> np.ndarray:
        """3D Slicer may crop it to what is drawn."""
        grid = self._grid_under(label := images.read_label(path), path)
        label = label.in_unit_of(grid)
        if (same := as_stored(label, grid)) is not None:
            return same
        if not grids.shares_lattice(label.affine, grid):
            raise UserError(f"{path} has {label.describe_grid()}, but its scan {grid.describe_grid()}. {ON_ITS_GRID}")
        array = np.zeros(grid.shape, label.array.dtype)
        for value in filter(None, images.label_values(label.array)):
            array[grids.placed(Volume(label.array == value, label.affine), grid, f"label {value}", path, notes)] = value
        return array

    def _segments(self, path: Path, labels: Labels, further: Labels | None, notes: list[str]) -> np.ndarray | None:
        """None for a file that does not name its segments."""
        grid, image = self.channels[0], getattr(self.sources[0], "grid", Image())
        if path.suffix == ".dcm":
            from rankwise_tools.convert import dicom_index, references

            header = dicom_index.read_header(path)
            if not header or header.fault or not (header.annotations or header.patient):
                raise UserError((header and header.fault) or f"{path} holds no segmentation. Export it again.")
            parts = [(one, references.masks_of(one, image, grid, notes)) for one in header.annotations]
        elif path.suffix == ".nrrd":
            from rankwise_tools.convert import slicer

            if not (found := slicer.segmentation_at(path)):
                return None
            parts = [(found, found.open(image, self._grid_under(found.grid(), path), notes))]
        else:
            return None
        known = (
            {name: value for name, value in painted(further).items() if value not in labels.values} if further else {}
        )
        values = {plain_name(name): value for name, value in (known | painted(labels)).items()}
        drawn = []
        for annotation, masks in parts:
            named = {values.get(plain_name(name)) for name in annotation.names}
            for index, name in enumerate(annotation.names):
                if (mask := masks(index)).any():
                    value = values.get(plain_name(name)) or _number_of(annotation, index, {*labels.values} - named)
                    if not value:
                        classes = list(known | painted(labels))
                        raise UserError(f"{path} has a segment {name!r}. Name it after its class, one of {classes}.")
                    drawn.append((value, name, mask))
        return _merged(drawn, labels, grid.shape, path)


def _number_of(annotation: Any, index: int, free: set[int]) -> int | None:
    """Slicer also numbers the segments that a person adds, so the number counts only where it is the voxels' value."""
    found = NUMBERED.fullmatch(name := plain_name(annotation.names[index]))
    stored = annotation.places[index][1] if hasattr(annotation, "places") else None
    is_value = found and (int(found[1]) == stored or name.startswith("label")) and int(found[1]) in free
    return int(found[1]) if found and is_value else None


def _merged(drawn: list[tuple[int, str, np.ndarray]], labels: Labels, shape: Sequence[int], path: Path) -> np.ndarray:
    """Regions lie over each other in the order in which they are painted. Classes may not overlap."""
    order = {value: place for place, value in enumerate(painted(labels).values())}
    array = np.zeros(shape, np.int32)
    for value, name, mask in sorted(drawn, key=lambda one: order.get(one[0], len(order))):
        if not labels.paint and (shared := np.count_nonzero((array[mask] != 0) & (array[mask] != value))):
            raise UserError(f"in {path}, {name} shares {shared} voxels with another segment. Give each voxel to one.")
        array[mask] = value
    return array
