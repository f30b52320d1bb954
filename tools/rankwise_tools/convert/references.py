"""What a structure set and a SEG have in common: each says what it was drawn on, and lies on those slices."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from rankwise.errors import UserError
from rankwise.segmentation.data.images import FROM_LPS, Image, Volume
from rankwise.segmentation.dicom import files, spacing
from rankwise.segmentation.dicom.series import Series
from rankwise.wording import counted
from rankwise_tools.convert.model import Annotation, Masks


@dataclass(eq=False)
class DicomAnnotation(Annotation):
    """`numbers` are those of `names` in the file. Of the slices that it `lists`, it has `drawn_on` some.

    `frames` are those that it is drawn on within files, as far as it says.
    """

    numbers: list[int] = field(default_factory=list)
    study: str = ""
    frame: str = ""
    series: set[str] = field(default_factory=set)
    lists: set[str] = field(default_factory=set)
    drawn_on: set[str] = field(default_factory=set)
    frames: set[tuple[str, int]] = field(default_factory=set)
    uneven: Series | None = None

    def names_another_series(self, image: Image) -> bool:
        """Then only their frame of reference ties the two together."""
        if not (isinstance(image, Series) and self.series):
            return False
        return image.uid not in self.series and not (self.lists | self.drawn_on) & image.all_instances

    def check_slices(self, image: Image, notes: list[str]) -> None:
        """Only the slices that a file names can show that a series has lost its last one, or every other one.

        Where it names none of the series' slices, they were given new UIDs, and nothing can be told.
        """
        if not isinstance(image, Series) or len(self.series) > 1:
            return
        present = image.all_instances
        if (self.lists | self.drawn_on) & present:
            if lost := self.drawn_on - present:
                raise UserError(
                    f"{self.path} is drawn on {counted(len(lost), 'slice that is', 'slices that are')} missing from "
                    f"the series {image}. Export the series again."
                )
            if lost := self.lists - present:
                if not image.is_even:
                    raise UserError(f"{self.path} lists slices that the uneven series {image} lacks. Export it again.")
                missing = counted(len(lost), "slice is", "slices are")
                notes.append(f"{missing} missing from the labelled series, beyond those that are drawn on.")

    def spread(self, points: Any) -> np.ndarray:
        """LPS points, moved along with `uneven` slices as those are spread evenly between the first and the last."""
        if not self.uneven:
            return np.asarray(points)
        depths, step = self.uneven.depths, (FROM_LPS @ self.uneven.affine)[:3, 2]
        places = _places(points, self.uneven)
        shifts = spacing.among_slices(places, depths) * depths[-1] / (len(depths) - 1) - places
        return np.asarray(points + shifts[..., None] * step)


def _places(points: Any, series: Series) -> np.ndarray:
    return np.asarray(apply_affine(np.linalg.inv(FROM_LPS @ series.affine), points)[..., 2])


def _is_on_slices(annotation: Annotation, series: Series) -> bool:
    """Rather than on a grid of its own, as where a program has resampled the series."""
    if not isinstance(annotation, DicomAnnotation):
        own = annotation.grid()
        return own is not None and sorted(own.shape) == sorted((*series.shape[:2], len(series.slices)))
    with files.opened(annotation.path, pixels=False) as dataset:
        places = [_places(frame.position, series) for frame in files.frames_of(dataset) if frame.position]
    apart = np.abs(np.subtract.outer(places, series.depths))
    under = np.unique(apart.argmin(axis=1))
    gaps = np.diff(series.depths[under])
    is_coarser = (np.diff(under)[gaps < gaps.min(initial=np.inf) + 0.1] > 1).any()  # its closest frames skip a slice
    return bool((apart.min(axis=1) < 0.1).all() and (annotation.drawn_on or not is_coarser))


def masks_of(annotation: Annotation, image: Image, grid: Volume, notes: list[str]) -> Masks:
    """What was drawn on uneven slices is read on those, spread evenly, and then resampled as the image was."""
    if not isinstance(image, Series) or image.is_even or not _is_on_slices(annotation, image):
        return annotation.open(image, grid, notes)
    shape, depths = (1, *grid.shape[:2], len(image.slices)), image.depths
    slices = Volume(np.broadcast_to(False, shape), grid.affine * [1, 1, depths[-1] / (len(depths) - 1), 1])
    annotation = replace(annotation, uneven=image) if isinstance(annotation, DicomAnnotation) else annotation
    masks = annotation.open(image, slices, notes)
    return lambda index: spacing.evened(masks(index), depths)
