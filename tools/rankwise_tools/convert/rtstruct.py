"""RT structure sets. Contours are placed by their coordinates, never by the slices that they name."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset

from rankwise.errors import UserError
from rankwise.segmentation.data.images import Volume
from rankwise.wording import counted
from rankwise_tools.convert import dicom_files, grids, polygons
from rankwise_tools.convert.dicom_files import instances_in, items, text
from rankwise_tools.convert.model import Image, Masks, reading
from rankwise_tools.convert.references import DicomAnnotation

PLAIN, XOR = "CLOSED_PLANAR", "CLOSEDPLANAR_XOR"
# In slices: how far a contour may lie from a slice's plane, and how far from another to count as in the same plane.
ON_SLICE, SAME_PLANE = 0.25, 0.05


def _closed_contours(dataset: Dataset) -> dict[int, list[Dataset]]:
    """By the structure's number. Points and open lines enclose nothing."""
    found = defaultdict(list)
    for drawing in items(dataset, "ROIContourSequence"):
        for contour in items(drawing, "ContourSequence"):
            if text(contour, "ContourGeometricType") in (PLAIN, XOR):
                found[int(drawing.ReferencedROINumber)].append(contour)
    return found


def _points(contour: Dataset) -> np.ndarray:
    """From the bytes: pydicom would make an object of each number."""
    numbers = (contour.get_item("ContourData").value or b"").strip(b" \0")
    return np.array(numbers.split(b"\\") if numbers else [], float).reshape(-1, 3)


@dataclass(eq=False)
class StructureSet(DicomAnnotation):
    def open(self, image: Image, grid: Volume, notes: list[str]) -> Masks:
        self.check_slices(image, notes)
        with dicom_files.opened(self.path) as dataset:
            closed = _closed_contours(dataset)

        def mask(index: int) -> np.ndarray:
            contours = closed[self.numbers[index]]
            with reading(self.path):
                points = [one for one in map(_points, contours) if len(one)]
            xor = any(text(contour, "ContourGeometricType") == XOR for contour in contours)
            name = self.names[index]
            filled, skipped = _filled(points, xor, grid, what := f"the contours of {name} in {self.path}")
            if skipped:
                notes.append(f"{name} also has contours between the slices, which are left out. Are slices missing?")
            gaps = np.diff(np.flatnonzero(filled.any(axis=(0, 1))))
            if gaps.size and gaps.min() > 1:
                if self.names_another_series(image):
                    raise UserError(f"{what} skip slices, as they were drawn on another series. Export that one.")
                notes.append(f"{name} is drawn on no two neighbouring slices. Those between stay empty.")
            return filled

        return mask


def _filled(contours: list[np.ndarray], xor: bool, grid: Volume, what: str) -> tuple[np.ndarray, int]:
    """And how many contours lie between the slices."""
    to_grid, planes = np.linalg.solve(grid.affine, grids.FROM_LPS), defaultdict(list)
    remedy = "Slices are missing, or they were drawn on another series. Export both again."
    placed = [apply_affine(to_grid, points) for points in contours]
    for points in placed:
        if not np.ptp(points[:, 2]) <= 2 * ON_SLICE:
            raise UserError(f"{what} cut across the slices, so they were drawn on another series. Export that one.")
        depth = float(points[:, 2].mean())
        planes[round(depth)].append((depth, points[:, :2]))
    if beyond := [z for z in planes if not 0 <= z < grid.shape[2]]:
        raise UserError(f"{what} lie on {counted(len(beyond), 'slice')} beyond the series' ends. {remedy}")
    if placed and not any(((p.max(axis=0) > -0.5) & (p.min(axis=0) < np.add(grid.shape, -0.5))).all() for p in placed):
        raise UserError(f"{what} lie outside the image, so they were drawn on another series. Export that one.")
    mask, skipped = grids.empty_mask(grid), len(contours)
    for z, found in planes.items():
        # Some programs contour between the slices too. Those planes would cut holes in this one.
        nearest = found[int(np.argmin([abs(depth - z) for depth, _ in found]))][0]
        if abs(nearest - z) > ON_SLICE:
            raise UserError(f"{what} lie between the series' slices. {remedy}")
        own = [points for depth, points in found if abs(depth - nearest) < SAME_PLANE]
        mask[:, :, z] = polygons.fill(own, grid.shape[:2], xor)
        skipped -= len(own)
    return mask, skipped


def structure_sets_in(dataset: Dataset, path: Path) -> list[StructureSet]:
    """One for each frame of reference. A structure without closed contours is a template's entry that nobody drew."""
    if "ROIContourSequence" not in dataset:
        raise dicom_files.truncated(path, "its contours are missing or cut off")
    closed, references = _closed_contours(dataset), items(dataset, "ReferencedFrameOfReferenceSequence")
    description = " ".join(filter(None, (text(dataset, name) for name in ("StructureSetLabel", "SeriesDescription"))))
    by_frame: dict[str, StructureSet] = {}
    for region in items(dataset, "StructureSetROISequence"):
        if not (contours := closed.get(number := int(region.ROINumber))):
            continue
        frame = text(region, "ReferencedFrameOfReferenceUID")
        if frame not in by_frame:
            own = [one for one in references if text(one, "FrameOfReferenceUID") == frame] or references
            series = [s for one in own for s in items(one, "RTReferencedStudySequence", "RTReferencedSeriesSequence")]
            by_frame[frame] = StructureSet(
                *(path, [], description),
                study=text(dataset, "StudyInstanceUID"),
                frame=frame,
                series={text(one, "SeriesInstanceUID") for one in series} - {""},
                lists=instances_in([image for one in series for image in items(one, "ContourImageSequence")]),
            )
        found = by_frame[frame]
        found.names.append(text(region, "ROIName") or f"structure_{number}")
        found.numbers.append(number)
        found.drawn_on |= instances_in([image for one in contours for image in items(one, "ContourImageSequence")])
    return list(by_frame.values())
