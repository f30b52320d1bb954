"""Predicting by a plan's `cascade`: every few voxels of the whole case first, then all voxels near what that found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from rankwise.core.cache.boxed import nonzero_box
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.sampling.cascade import every
from rankwise.segmentation.transforms.logits import Logits, Span

MARGIN = 0.25  # of a patch's side, around what the coarse stage found
SURE = 10.0  # a logit


@dataclass
class Near(Logits):
    """`inner` has the logits of `box`. Where `near`, which has the box's shape, is not set, all is `background`."""

    inner: Logits
    box: list[list[int]]
    near: Tensor
    background: Tensor
    shape: Sequence[int]

    def __post_init__(self) -> None:
        self.channels, self.most_rows = self.inner.channels, self.inner.most_rows

    def columns(self) -> tuple[int, int]:
        """As narrow as those of `inner`."""
        y, z = (
            1 if count == 1 else -(-count * whole // part)
            for count, whole, part in zip(self.inner.columns(), self.shape[1:], self.inner.shape[1:], strict=True)
        )
        return y, z

    def _shared(self, axis: int, span: Span) -> tuple[Span, slice] | None:
        """What a span and the box have in common, as a place in the box and as one in the span."""
        start, stop = self.box[axis]
        low, high = max(span[0], start), min(span[1], stop)
        return ((low - start, high - start), slice(low - span[0], high - span[0])) if low < high else None

    def column(self, y: Span, z: Span) -> Callable[[int, int], Tensor]:
        ys, zs = self._shared(1, y), self._shared(2, z)
        inner = self.inner.column(ys[0], zs[0]) if ys and zs else None

        def read(start: int, stop: int) -> Tensor:
            result = self.background.repeat(1, stop - start, y[1] - y[0], z[1] - z[0])
            if inner and ys and zs and (xs := self._shared(0, (start, stop))):
                near, found = self.near[slice(*xs[0]), slice(*ys[0]), slice(*zs[0])], inner(*xs[0]).to(result.device)
                result[:, xs[1], ys[1], zs[1]] = torch.where(near, found, self.background)
            return result

        return read

    def on_host(self) -> Logits:
        return replace(self, inner=self.inner.on_host(), near=self.near.cpu(), background=self.background.cpu())


def in_two_stages(
    image: Tensor,
    coarse: Callable[[Tensor], Logits],
    fine: Callable[[Tensor], Logits],
    steps: Sequence[int],
    patch: Sequence[int],
    labels: Labels,
) -> Logits:
    """Where the coarse stage finds nothing, the fine one looks everywhere."""
    logits = coarse(every(image, steps)).whole()
    if not (found := labels.decide(logits).cpu().numpy() > 0).any():
        return fine(image)
    reach = np.ceil(MARGIN * np.divide(patch, steps)).astype(int)
    near, box = ndimage.maximum_filter(found, 2 * reach + 1), []
    for (start, stop), step, side, whole in zip(nonzero_box([near]), steps, patch, image.shape[1:], strict=True):
        size = min(max((stop - start) * step, side), whole)  # a smaller box would be padded with zeros
        first = min(max(((start + stop) * step - size) // 2, 0), whole - size)
        box.append([first, first + size])
    near = near[np.ix_(*(np.arange(*span) // step for span, step in zip(box, steps, strict=True)))]
    background = logits.new_full((len(logits), 1, 1, 1), -SURE)
    background[0] = -SURE if labels.paint else SURE
    inner = fine(image[(slice(None), *(slice(*span) for span in box))])
    return Near(inner, box, torch.from_numpy(near).to(logits.device), background, image.shape[1:])
