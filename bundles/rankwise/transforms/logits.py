"""A volume's logits, as something to read in parts."""

from collections.abc import Callable, Sequence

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


class WholeLogits(Logits):
    def __init__(self, values: torch.Tensor) -> None:
        self.values, self.channels, self.shape = values, len(values), values.shape[1:]

    def column(self, y: Span, z: Span) -> Callable[[int, int], torch.Tensor]:
        return lambda start, stop: self.values[:, start:stop, slice(*y), slice(*z)].float()

    def on_host(self) -> Logits:
        return WholeLogits(self.values.cpu())
