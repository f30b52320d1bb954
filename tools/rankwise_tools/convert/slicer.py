"""3D Slicer's `.seg.nrrd`: named segments, in as many layers as their overlaps need."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import nrrd
import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.headers import nrrd_units_mm, scaled
from rankwise.segmentation.data.images import Image, Volume, check_size, label_values, reading
from rankwise.segmentation.formats import codes
from rankwise_tools.convert import grids
from rankwise_tools.convert.model import Annotation, Masks, refuse_undescribed, unless_lost

# The signs that take each space to RAS.
SPACES = {"right-anterior-superior": (1, 1), "left-anterior-superior": (-1, 1), "left-posterior-superior": (-1, -1)}
SPACES |= {"ras": (1, 1), "las": (-1, 1), "lps": (-1, -1)}


def _header(file: IO[bytes]) -> dict[str, Any]:
    """Given bytes, pynrrd would drop every letter of a name that is not ASCII."""
    return dict(nrrd.read_header(line.decode(errors="replace") for line in iter(file.readline, b"")))


def _grid(header: dict[str, Any], path: Path) -> tuple[Volume, list[int]]:
    """And the axis that holds the layers, if there is one."""
    directions = np.array(header["space directions"], float)
    is_spatial = np.isfinite(directions).all(axis=1)
    if (signs := SPACES.get(str(header.get("space")).lower())) is None or is_spatial.sum() != 3:
        raise UserError(f"{path} does not say how it lies in the patient. Save it again with 3D Slicer.")
    check_size(path, header["sizes"].tolist())
    affine = np.eye(4)
    affine[:3] = np.c_[directions[is_spatial].T, header.get("space origin", np.zeros(3))]
    nothing = np.broadcast_to(False, (1, *header["sizes"][is_spatial]))
    units = nrrd_units_mm(path)
    affine = scaled(np.diag([*signs, 1, 1]) @ affine, units)
    return Volume(nothing, affine, unit_mm=units[0]), np.flatnonzero(~is_spatial).tolist()


@dataclass(eq=False)
class SlicerSegmentation(Annotation):
    """`places` has each segment's layer and value. Before Slicer 4.11 each had a layer to itself, and no value."""

    places: list[tuple[int, int | None]] = field(default_factory=list)

    def grid(self) -> Volume:
        with reading(self.path), open(self.path, "rb") as file:
            return _grid(_header(file), self.path)[0]

    def open(self, image: Image, grid: Volume, notes: list[str]) -> Masks:
        with reading(self.path), open(self.path, "rb") as file:
            own, axes = _grid(header := _header(file), self.path)
            array = nrrd.read_data(header, file, str(self.path))
            stack = np.moveaxis(array, axes[0], 0) if axes else array[None]
            # Slicer saves a single voxel where nothing is drawn, however many layers the header names.
            layers = [stack[layer if array.size > 1 else 0] for layer, _ in self.places]
        for layer, voxels in enumerate(stack):
            named = {value for place, value in self.places if place == layer}
            if None not in named:
                refuse_undescribed({*label_values(voxels)} - named - {0}, self.path)
        affine = own.in_unit_of(grid).affine

        def mask(index: int) -> np.ndarray:
            value = self.places[index][1]
            voxels = layers[index] != 0 if value is None else layers[index] == value
            placed = grids.placed(Volume(voxels[None], affine), grid, self.names[index], self.path, notes)
            return unless_lost(placed, voxels.any(), self.names[index], self.path)

        return mask


def segmentation_at(path: Path) -> SlicerSegmentation | None:
    """None for a file with no segments in its header. An empty one that is marked as not started is undrawn."""
    if path.suffix.lower() not in (".nrrd", ".nhdr"):
        return None
    with reading(path), open(path, "rb") as file:
        header = _header(file)
        numbers = sorted({int(found[1]) for key in header if (found := re.match(r"Segment(\d+)_", key))})
        found_here = SlicerSegmentation(path, [])
        for number in numbers:
            name, layer, value, extent, tags = (
                header.get(f"Segment{number}_{key}") for key in ("Name", "Layer", "LabelValue", "Extent", "Tags")
            )
            if "Segmentation.Status:notstarted" in (tags or "") and (extent or "").split()[:2] == ["0", "-1"]:
                continue
            found_here.codes[len(found_here.names)] = codes.in_slicer(tags or "")
            found_here.names.append(name or f"segment_{number}")
            unstated_layer = number if value is None else 0
            found_here.places.append((int(layer or unstated_layer), None if value is None else int(value)))
    return found_here if numbers else None
