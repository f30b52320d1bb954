"""RT structure sets. Contours are placed by their coordinates, never by the slices that they name.

Closed contours of any type count, and points and open lines do not. What overhangs a whole series is cut off. These
fail their case: contours across the slices or halfway between them, a structure that is drawn on every other slice or
has an open contour in place of a closed one, and contours of no named structure.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset

from rankwise.errors import UserError
from rankwise.segmentation.data.grids import empty_mask
from rankwise.segmentation.data.images import FROM_LPS, Image, Volume, reading
from rankwise.segmentation.dicom import files
from rankwise.segmentation.dicom.files import instances_in, items, text
from rankwise.segmentation.formats import codes
from rankwise.wording import counted
from rankwise_tools.convert import polygons
from rankwise_tools.convert.model import Masks, has_all_slices
from rankwise_tools.convert.references import DicomAnnotation

XOR, OPEN = "CLOSEDPLANAR_XOR", ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
# In slices: how far a contour may be tilted, and how far it may lie from another to count as in the same plane.
MOST_TILT, SAME_PLANE = 0.5, 0.05
EXPORT_BOTH = "Slices are missing, or they were drawn on another series. Export both again."


def _contours(dataset: Dataset) -> dict[int, list[Dataset]]:
    """By the structure's number."""
    found: dict[int, list[Dataset]] = defaultdict(list)
    for drawing in items(dataset, "ROIContourSequence"):
        found[int(drawing.ReferencedROINumber)] += items(drawing, "ContourSequence")
    return found


def _numbers(contour: Dataset) -> bytes:
    """As they are stored: pydicom would make an object of each."""
    return bytes(getattr(contour.get_item("ContourData"), "value", None) or b"").strip(b" \0")


def _points(contour: Dataset) -> np.ndarray:
    return np.array(numbers.split(b"\\") if (numbers := _numbers(contour)) else [], float).reshape(-1, 3)


def _is_closed(contour: Dataset) -> bool:
    """Programs have types of their own, such as INTERPOLATED_PLANAR. An open line may end where it began."""
    if text(contour, "ContourGeometricType").upper() not in OPEN:
        return bool(_numbers(contour))
    return len(points := _points(contour)) > 3 and np.allclose(points[0], points[-1], rtol=0, atol=0.01)


def _by_slice(contours: list[np.ndarray], what: str) -> tuple[dict[int, list[np.ndarray]], int]:
    """For each slice the contours of the plane nearest to its centre, and how many others lie between the slices."""
    planes = defaultdict(list)
    for points in contours:
        if not np.ptp(points[:, 2]) <= MOST_TILT:
            raise UserError(f"{what} cut across the slices, so they were drawn on another series. Export that one.")
        depth = float(points[:, 2].mean())
        if abs(depth - round(depth)) < 0.49:
            planes[round(depth)].append((depth, points[:, :2]))
    if not planes:
        raise UserError(f"{what} lie halfway between the series' slices. Export the series that they were drawn on.")
    # Finer planes are as close across the slices' borders as within them. Otherwise those of a slice are one plane.
    across = [min(d for d, _ in planes[z + 1]) - max(d for d, _ in planes[z]) for z in planes if z + 1 in planes]
    found, same = {}, max(SAME_PLANE, min(across, default=0) / 2)
    for z, own in planes.items():
        nearest = own[int(np.argmin([abs(depth - z) for depth, _ in own]))][0]
        found[z] = [points for depth, points in own if abs(depth - nearest) < same]
    return found, len(contours) - sum(map(len, found.values()))


def _reach_into(grid: Volume, contours: list[np.ndarray]) -> bool:
    return any(((one.max(axis=0) > -0.5) & (one.min(axis=0) < np.add(grid.shape, -0.5))).all() for one in contours)


def _filled(planes: dict[int, list[np.ndarray]], xor: bool, grid: Volume) -> np.ndarray:
    """A structure so thin that it encloses no voxel's centre gets the voxels that its corners lie in."""
    mask = empty_mask(grid)
    for z, contours in planes.items():
        mask[:, :, z] = polygons.fill(contours, grid.shape[:2], xor)
    for z, contours in () if mask.any() else planes.items():
        corners = np.vstack(contours).round().astype(int)
        x, y = corners[((corners >= 0) & (corners < grid.shape[:2])).all(axis=1)].T
        mask[x, y, z] = True
    return mask


@dataclass(eq=False)
class StructureSet(DicomAnnotation):
    def open(self, image: Image, grid: Volume, notes: list[str]) -> Masks:
        self.check_slices(image, notes)
        with files.opened(self.path) as dataset:
            contours = _contours(dataset)
        to_grid, is_whole = (
            np.linalg.solve(grid.affine, FROM_LPS),
            has_all_slices(image, self.lists | self.drawn_on),
        )

        def placed(number: int, closed: bool = True) -> list[np.ndarray]:
            with reading(self.path):
                points = [_points(one) for one in contours[number] if _is_closed(one) == closed]
            return [apply_affine(to_grid, self.spread(one)) for one in points if len(one)]

        def mask(index: int) -> np.ndarray:
            name, number = self.names[index], self.numbers[index]
            what = f"the contours of {name} in {self.path}"
            if not _reach_into(grid, closed := placed(number)):
                if is_whole and any(_reach_into(grid, placed(other)) for other in self.numbers):  # as a couch's rails
                    return empty_mask(grid)
                raise UserError(f"{what} lie outside the image, so they were drawn on another series. Export that one.")
            planes, skipped = _by_slice(closed, what)
            if skipped:
                if self.lists and not is_whole:
                    raise UserError(f"{what} lie between the series' slices. {EXPORT_BOTH}")
                notes.append(f"{name} also has contours between the slices. Each slice has those nearest to it.")
            if lines := placed(number, closed=False):
                if any(len(points) > 2 and round(points[:, 2].mean()) not in planes for points in lines):
                    raise UserError(f"{what} are not all closed, which would leave a gap. Close them.")
                notes.append(f"{name} also has points or open lines, which enclose nothing.")
            if beyond := planes.keys() - range(grid.shape[2]):
                spans_all = len(planes) - len(beyond) == grid.shape[2]
                if not (is_whole or (spans_all and not self.lists)):
                    slices = counted(len(beyond), "slice")
                    raise UserError(f"{what} lie on {slices} beyond the series' ends. {EXPORT_BOTH}")
                notes.append(f"{name} runs past the series' ends, and is cut off there.")
            xor = any(text(one, "ContourGeometricType") == XOR for one in contours[number])
            filled = _filled({z: own for z, own in planes.items() if z not in beyond}, xor, grid)
            drawn = np.flatnonzero(filled.any(axis=(0, 1)))
            if len(drawn) > 1 and np.diff(drawn).min() > 1:
                if self.names_another_series(image):
                    raise UserError(f"{what} skip slices, as they were drawn on another series. Export that one.")
                if len(drawn) > 2 and (filled[:, :, drawn[1:]] & filled[:, :, drawn[:-1]]).any(axis=(0, 1)).all():
                    raise UserError(f"{what} skip slices, so its label would be striped. Interpolate them, and export.")
                notes.append(f"{name} is drawn on no two neighbouring slices. Those between stay empty.")
            return filled

        return mask


def structure_sets_in(dataset: Dataset, path: Path) -> list[StructureSet]:
    """One for each frame of reference. A structure without closed contours is a template's entry that nobody drew."""
    if "ROIContourSequence" not in dataset:
        raise files.truncated(path, "its contours are missing or cut off")
    drawn, references = _contours(dataset), items(dataset, "ReferencedFrameOfReferenceSequence")
    description = " ".join(filter(None, (text(dataset, name) for name in ("StructureSetLabel", "SeriesDescription"))))
    by_frame: dict[str, StructureSet] = {}
    regions = {int(region.ROINumber): region for region in items(dataset, "StructureSetROISequence")}
    if len(regions) < len(items(dataset, "StructureSetROISequence")):
        raise UserError(f"{path} gives two structures one number, so their contours are mixed. Export it again.")
    if strays := [number for number, contours in drawn.items() if contours and number not in regions]:
        raise UserError(f"{path} has contours of the structure {strays[0]}, but does not name it. Export it again.")
    observed = {one.get("ReferencedROINumber"): one for one in items(dataset, "RTROIObservationsSequence")}
    left_out = []
    for number, region in regions.items():
        name = text(region, "ROIName") or f"structure_{number}"
        if not (contours := [one for one in drawn[number] if _is_closed(one)]):
            left_out += [name] if drawn[number] else []
            continue
        frame = text(region, "ReferencedFrameOfReferenceUID")
        if frame not in by_frame:
            own = [one for one in references if text(one, "FrameOfReferenceUID") == frame] or references
            series = [s for one in own for s in items(one, "RTReferencedStudySequence", "RTReferencedSeriesSequence")]
            by_frame[frame] = StructureSet(
                *(path, [], description),
                left_out=left_out,
                study=text(dataset, "StudyInstanceUID"),
                frame=frame,
                series={text(one, "SeriesInstanceUID") for one in series} - {""},
                lists=instances_in([image for one in series for image in items(one, "ContourImageSequence")]),
            )
        found = by_frame[frame]
        found.codes[len(found.names)] = codes.in_dicom(observed.get(number, {}), codes.RTSTRUCT_TYPE)
        found.names.append(name)
        found.numbers.append(number)
        images = [image for one in contours for image in items(one, "ContourImageSequence")]
        found.drawn_on |= instances_in(images)
        found.frames |= files.frames_in(images)
    return list(by_frame.values()) or ([StructureSet(path, [], left_out=left_out)] if left_out else [])
