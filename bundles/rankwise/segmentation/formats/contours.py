"""A slice's mask as polygons that fill to exactly its pixels again."""

import numpy as np
from contourpy import contour_generator

# Just over a half puts each corner nearer to a pixel inside than to any outside. The polygon then also fills rightly
# in programs that round its corners to pixels.
LEVEL = 0.51


def _with_hole(ring: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """DICOM's keyhole: a channel of no width, from the hole's top up to the ring. It bends, to miss pixels' centres."""
    hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
    above = np.flatnonzero((np.abs(ring[:, 0] - hole[0, 0]) < 1e-6) & (ring[:, 1] < hole[0, 1]))
    at = above[ring[above, 1].argmax()]
    bend = (ring[at] + hole[0]) / 2 + [0.25, 0]
    return np.vstack([ring[: at + 1], bend, hole, hole[0], bend, ring[at:]])


def _corners(ring: np.ndarray) -> np.ndarray:
    turn = np.roll(ring, 1, axis=0) + np.roll(ring, -1, axis=0) - 2 * ring
    return np.asarray(ring[np.abs(turn).max(axis=1) > 1e-6])


def outlines(inside: np.ndarray) -> list[np.ndarray]:
    """For each connected part of an (x, y) mask, the (x, y) corners of one polygon, with its holes cut out.

    No two overlap, so it does not matter whether a reader unites a slice's contours or takes their exclusive or.
    """
    xs, ys = (np.flatnonzero(inside.any(axis=other)) for other in (1, 0))
    if not len(xs):
        return []
    heights = np.pad(inside[xs[0] : xs[-1] + 1, ys[0] : ys[-1] + 1].T, 1).astype(float)
    polygons = []
    for points, offsets in zip(*contour_generator(z=heights, fill_type="OuterOffset").filled(LEVEL, 2), strict=True):
        ring, *holes = (closed[:-1] for closed in np.split(points, offsets[1:-1]))
        for hole in sorted(holes, key=lambda hole: hole[:, 1].min()):  # a channel may end on a hole above
            ring = _with_hole(ring, hole)
        polygons.append(_corners(ring) + np.array([xs[0] - 1, ys[0] - 1]))
    return polygons
