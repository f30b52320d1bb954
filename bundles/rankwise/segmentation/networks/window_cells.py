"""Which tokens attend to which in a Swin block, worked out once per feature-map size.

Swin pads the map to whole windows, rolls it, and masks pairs that the roll brought together. That amounts to cutting
the map into boxes, here called cells, with full attention inside each and none between them. Listing the cells
replaces the padding, the roll and the mask, and leaves no work for padded queries or masked pairs.
"""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class CellGroup:
    """Cells of one shape and one place in their windows, which therefore share a position bias."""

    count: int
    real: Tensor  # The flat positions, in the window, of a cell's tokens.
    padded: Tensor  # The same for its padding, which is attended to like any token.


@dataclass(frozen=True)
class Cells:
    """A partition of the tokens. `order` lists them by group, then cell; `inverse` undoes that."""

    groups: tuple[CellGroup, ...]
    order: Tensor
    inverse: Tensor


class _Span(NamedTuple):
    """A cell's extent on one axis."""

    offset: int  # From the start of its window.
    length: int
    real: int  # The length without padding.


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)  # The result outlives the call, and autograd refuses tensors made in inference mode.
def find_cells(size: tuple[int, ...], window: tuple[int, ...], shift: tuple[int, ...]) -> Cells:
    """Partition a 3D map, given the window and shift that MONAI's `get_window_size` chose for it."""
    tokens = torch.arange(size[0] * size[1] * size[2]).view(size)
    positions = torch.arange(window[0] * window[1] * window[2]).view(window)
    axes = [_cut_axis(*axis) for axis in zip(size, window, shift, strict=True)]
    groups, order = [], []
    for spans in itertools.product(*axes):
        whole = positions[tuple(slice(span.offset, span.offset + span.length) for span in spans)]
        real = whole[tuple(slice(span.real) for span in spans)].flatten()
        corners = list(itertools.product(*(starts[span] for starts, span in zip(axes, spans, strict=True))))
        for corner in corners:
            box = tuple(slice(start, start + span.real) for start, span in zip(corner, spans, strict=True))
            order.append(tokens[box].flatten())
        groups.append(CellGroup(len(corners), real, whole[~torch.isin(whole, real)]))
    flat = torch.cat(order)
    return Cells(tuple(groups), flat, flat.argsort())


def _cut_axis(size: int, window: int, shift: int) -> dict[_Span, list[int]]:
    """The starts of the cells on one axis, by their extent. Cells of padding alone are dropped."""
    padded_size = size + -size % window
    edges = sorted({0, *range(shift, padded_size, window), padded_size})
    starts = defaultdict(list)
    for start, stop in itertools.pairwise(edges):
        if start < size:
            starts[_Span((start - shift) % window, stop - start, min(stop, size) - start)].append(start)
    return starts
