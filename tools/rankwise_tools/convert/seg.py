"""DICOM segmentations: binary, fractional and label maps. Each frame is placed by its own position.

A fractional voxel counts from a half up, and frames that are left out are empty. A frame without a position, or of no
named segment, fails its case.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset

from rankwise.errors import UserError
from rankwise.segmentation.data.grids import empty_mask, paint
from rankwise.segmentation.data.images import FROM_LPS, Image, Volume, label_values, reading
from rankwise.segmentation.dicom import files
from rankwise.segmentation.dicom.files import Frame, frames_of, instances_in, items, text
from rankwise.segmentation.dicom.spacing import OFF_PLACE
from rankwise.segmentation.formats import codes
from rankwise_tools.convert import grids
from rankwise_tools.convert.model import Masks, has_all_slices, refuse_undescribed, unless_lost
from rankwise_tools.convert.references import DicomAnnotation

BACKGROUND_CODE = "125040"


def _sources(frames: Sequence[Frame]) -> list[Dataset]:
    return [one for frame in frames for one in items(frame.own, "DerivationImageSequence", "SourceImageSequence")]


def _stated(frame: Frame, name: str) -> list[float]:
    return [abs(value) for value in frame.numbers("PixelMeasuresSequence", name) if value]


def _has_voxels_of(frames: Sequence[Frame], grid: Volume) -> bool:
    """Whether it was drawn on such slices as the image's, by its references or its own spacing."""
    steps = _stated(frames[0], "SpacingBetweenSlices") or _stated(frames[0], "SliceThickness")
    is_sliced = instances_in(_sources(frames)) or (steps and np.isclose(steps[0], grid.spacing[2], rtol=0.1))
    return bool(is_sliced) and np.allclose(frames[0].plane[:5:-1], grid.spacing[:2], rtol=1e-3)


def _flat(frame: Frame, thickness: float) -> np.ndarray:
    plane = frame.plane
    return FROM_LPS @ files.placement(plane, frame.position, files.normal_of(plane) * thickness)


def _slices_under(frames: Sequence[Frame], grid: Volume) -> np.ndarray | None:
    """The image's slice in whose plane each frame lies, if all lie in one."""
    depths = np.array([np.linalg.solve(grid.affine, _flat(frame, 1.0))[2] for frame in frames])
    tilt = np.abs(depths[:, :2]) @ [frames[0].dataset.Columns, frames[0].dataset.Rows]
    nearest = depths[:, 3].round()
    most = OFF_PLACE if _has_voxels_of(frames, grid) else 0.1  # positions may be rounded
    return nearest if (np.abs(depths[:, 3] - nearest) + tilt).max() < most else None


def _thickness(frames: Sequence[Frame], grid: Volume, on_slices: bool) -> float:
    """How much each frame stands for. Empty frames are left out, so their distances alone cannot tell."""
    normal = files.normal_of(frames[0].plane)
    depths = np.unique(np.round([normal @ frame.position for frame in frames], 3))
    gaps = np.diff(depths)
    gaps = gaps[gaps > 0.01]
    of_image = [abs(float(normal @ (FROM_LPS @ grid.affine)[:3, 2]))] if on_slices else []
    if on_slices and _has_voxels_of(frames, grid):
        return of_image[0]
    between, thick = _stated(frames[0], "SpacingBetweenSlices"), _stated(frames[0], "SliceThickness")
    smallest = [float(gaps.min())] if gaps.size else []
    contiguous = smallest if smallest and thick and np.isclose(smallest[0], thick[0], rtol=0.02) else []
    for candidate in (*between, *contiguous, *of_image, *thick, *smallest):
        steps = gaps / candidate
        if (np.abs(steps - steps.round().clip(1)) < 0.1).all():
            # Measured where that is possible: a rounded figure would leave thin gaps between the frames.
            return float(gaps.sum() / steps.round().sum()) if gaps.size else candidate
    raise ValueError("its frames are unevenly spaced, or have no thickness")


@dataclass(eq=False)
class Segmentation(DicomAnnotation):
    def open(self, image: Image, grid: Volume, notes: list[str]) -> Masks:
        self.check_slices(image, notes)
        with files.opened(self.path) as dataset:
            files.require_whole(dataset, self.path)
            frames, kind = frames_of(dataset), text(dataset, "SegmentationType")
            if kind not in ("BINARY", "FRACTIONAL", "LABELMAP"):
                raise UserError(f"{self.path} is a segmentation of the type {kind!r}. Export it as a binary one.")
            if any(len(frame.position) != 3 or len(frame.plane) != 8 for frame in frames):
                raise UserError(f"{self.path} does not say where its frames lie. Export it with their positions.")
            for frame in frames:
                frame.position = tuple(self.spread(frame.position))
            under = _slices_under(frames, grid)
            thickness = _thickness(frames, grid, under is not None)
            affines = [_flat(frame, thickness) for frame in frames]
            if kind == "LABELMAP":
                planes = [files.stored_pixels(dataset, self.path, index) for index in range(len(frames))]
                drawn = {value for plane in planes for value in label_values(plane)}
                drawn -= {0, dataset.get("PixelPaddingValue")}
            else:
                owners = [int(f.get("SegmentIdentificationSequence", "ReferencedSegmentNumber")) for f in frames]
                half = float(dataset.MaximumFractionalValue) / 2 if kind == "FRACTIONAL" else 1
                drawn = {*owners}
            refuse_undescribed(drawn - {segment.SegmentNumber for segment in dataset.SegmentSequence}, self.path)
        is_whole = has_all_slices(image, self.lists | self.drawn_on)
        is_on_grid = under is not None and np.allclose(sorted(frames[0].plane[6:]), sorted(grid.spacing[:2]), rtol=1e-3)
        if not is_on_grid:
            notes.append("a SEG is on another grid than the image, and is resampled by nearest neighbour.")

        def mask(index: int) -> np.ndarray:
            name, number = self.names[index], self.numbers[index]
            target, counts = empty_mask(grid), np.zeros(2, int)
            for place, affine in enumerate(affines):
                if kind == "LABELMAP":
                    plane = planes[place] == number
                elif owners[place] == number:
                    with reading(self.path):
                        plane = files.stored_pixels(dataset, self.path, place) >= half
                else:
                    continue
                if not is_whole and under is not None and not 0 <= under[place] < grid.shape[2] and plane.any():
                    raise UserError(
                        f"{name} in {self.path} lies on slices beyond the series' ends. Slices are missing, or it "
                        "was drawn on another series. Export both again."
                    )
                counts += paint(target, grid, plane[:, :, None], affine)
            grids.check_inside(int(counts[0]), int(counts[1]), name, self.path, notes)
            return unless_lost(target, counts[1], name, self.path)

        return mask


def _is_background(segment: Dataset, dataset: Dataset) -> bool:
    """Label maps describe that too, as the padding value or as 0."""
    values = {text(code, "CodeValue") for code in items(segment, codes.SEG_TYPE)}
    is_padding = segment.SegmentNumber == dataset.get("PixelPaddingValue", 0)
    return text(dataset, "SegmentationType") == "LABELMAP" and (is_padding or BACKGROUND_CODE in values)


def segmentation_in(dataset: Dataset, path: Path) -> Segmentation:
    if not items(dataset, "SegmentSequence") or len(frames_of(dataset)) != int(dataset.get("NumberOfFrames") or 1):
        raise files.truncated(path, "its segments or frames are missing")
    segments = [segment for segment in dataset.SegmentSequence if not _is_background(segment, dataset)]
    series = items(dataset, "ReferencedSeriesSequence")
    series += items(dataset, "StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence")
    names = [text(segment, "SegmentLabel") or f"segment_{segment.SegmentNumber}" for segment in segments]
    sources = _sources(frames_of(dataset))
    return Segmentation(
        *(path, names, text(dataset, "SeriesDescription")),
        codes={index: codes.in_dicom(segment, codes.SEG_TYPE) for index, segment in enumerate(segments)},
        numbers=[int(segment.SegmentNumber) for segment in segments],
        study=text(dataset, "StudyInstanceUID"),
        frame=text(dataset, "FrameOfReferenceUID"),
        series={text(one, "SeriesInstanceUID") for one in series} - {""},
        lists=instances_in([image for one in series for image in items(one, "ReferencedInstanceSequence")]),
        drawn_on=instances_in(sources),
        frames=files.frames_in(sources),
    )
