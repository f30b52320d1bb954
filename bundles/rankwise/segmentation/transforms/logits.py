"""A volume's logits, as something to read in parts."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

Span = tuple[int, int]


class Logits:
    """A volume's logits, read a column at a time, in ascending runs of at most `most_rows` rows.

    A read may overwrite what the one before it returned.
    """

    shape: Sequence[int]
    channels: int
    most_rows = 16

    def columns(self) -> tuple[int, int]:
        """Into how many parts a reader should cut the second and third axes."""
        return 1, 1

    def column(self, y: Span, z: Span) -> Callable[[int, int], torch.Tensor]:
        raise NotImplementedError

    def on_host(self) -> "Logits":
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        """All of them at once; on the host if the device has no room."""
        with suppress(torch.OutOfMemoryError):
            return self._whole()
        return self.on_host()._whole()

    def _whole(self) -> torch.Tensor:
        (rows, height, width), result = self.shape, None
        read = self.column((0, height), (0, width))
        for row in range(0, rows, self.most_rows):
            slab = read(row, min(row + self.most_rows, rows))
            result = slab.new_empty(self.channels, *self.shape) if result is None else result
            result[:, row : row + self.most_rows] = slab
        return result  # type: ignore[return-value]


class WholeLogits(Logits):
    def __init__(self, values: torch.Tensor) -> None:
        self.values, self.channels, self.shape = values, len(values), values.shape[1:]

    def column(self, y: Span, z: Span) -> Callable[[int, int], torch.Tensor]:
        return lambda start, stop: self.values[:, start:stop, slice(*y), slice(*z)].float()

    def on_host(self) -> Logits:
        return WholeLogits(self.values.cpu())
