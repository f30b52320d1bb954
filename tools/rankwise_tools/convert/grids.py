"""Putting masks on their image's grid, with what is doubtful about that."""

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.grids import as_stored, empty_mask, paint
from rankwise.segmentation.data.images import Volume


def is_sheared(affine: np.ndarray) -> bool:
    """As by a tilted gantry."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-3)


def shares_lattice(affine: np.ndarray, grid: Volume) -> bool:
    """Whether voxels of the two coincide, as those of a cropped copy do."""
    matrix = np.linalg.solve(grid.affine, affine)
    return bool(np.allclose(matrix, matrix.round(), atol=0.02) and np.abs(matrix[:3, :3].round()).sum() == 3)


def check_inside(outside: int, total: int, name: str, source: object, notes: list[str]) -> None:
    if outside > total / 2:
        raise UserError(
            f"{outside / total:.0%} of {name} in {source} lies outside the image, so it seems to belong to another "
            "one. Check the pair, and their headers."
        )
    if outside:
        notes.append(f"part of {name} lies outside the image, and is cut off. Check whether slices are missing.")


def placed(mask: Volume, grid: Volume, name: str, source: object, notes: list[str]) -> np.ndarray:
    """A mask of booleans on `grid`, by nearest neighbour."""
    if (same := as_stored(mask, grid)) is not None:
        return same
    target = empty_mask(grid)
    outside, total = paint(target, grid, mask.array[0], mask.affine)
    check_inside(outside, total, name, source, notes)
    if total and not shares_lattice(mask.affine, grid):
        notes.append(f"{name} is drawn on another grid than the image, and is resampled by nearest neighbour.")
    return target
