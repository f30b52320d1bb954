"""What every format is given."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rankwise.segmentation.data.recipe import Channel
from rankwise.segmentation.formats.codes import Codes

MAKER = "rankwise"


@dataclass
class Segment:
    """A class: the mask's `values` that make it up, and its colour as red, green and blue bytes."""

    name: str
    values: list[int]
    colour: tuple[int, ...]
    codes: Codes = field(default_factory=dict)

    def inside(self, mask: np.ndarray) -> np.ndarray:
        return np.asarray(np.logical_or.reduce([mask == value for value in self.values]))


@dataclass
class Segmentation:
    """`mask` has label values on the grid of the image `source`, and `affine` takes its indices to RAS millimetres.

    `model` is a digest of the weights and options that made it.
    """

    mask: np.ndarray
    affine: np.ndarray
    segments: list[Segment]
    source: Path | Channel
    model: str

    @property
    def lps_affine(self) -> np.ndarray:
        return np.diag([-1.0, -1.0, 1.0, 1.0]) @ self.affine

    def layers(self) -> list[list[int]]:
        """The segments' places in `segments`, in groups within which no two can overlap."""
        layers: list[list[int]] = []
        for place, segment in enumerate(self.segments):
            for layer in layers:
                if not any({*segment.values} & {*self.segments[other].values} for other in layer):
                    layer.append(place)
                    break
            else:
                layers.append([place])
        return layers

    def painted(self, layer: list[int], numbers: list[int]) -> np.ndarray:
        """One of `layers` as a label map, in which each segment has its entry of `numbers`."""
        result = np.zeros_like(self.mask, np.min_scalar_type(max(numbers)))
        for place in layer:
            result[self.segments[place].inside(self.mask)] = numbers[place]
        return result
