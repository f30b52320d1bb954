"""Where to cut a patch, and from which depth of the network on every rank holds all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from rankwise.extras.split.survey import Layer, refuse


@dataclass(frozen=True)
class Slabs:
    """`axis` is spatial. A map of `coarsest` planes or more along it is cut, always at the same places."""

    axis: int
    coarsest: int
    ranks: int

    @property
    def dim(self) -> int:
        return self.axis + 2

    def cuts(self, shape: Sequence[int]) -> bool:
        """`shape` is a whole batch's, as below."""
        return shape[self.dim] >= self.coarsest

    def planes(self, shape: Sequence[int], index: int) -> range:
        """Those of the slab `index`. The first slabs are the thickest."""
        unit = shape[self.dim] // self.coarsest
        each, extra = divmod(self.coarsest, self.ranks)
        return range(*(unit * (each * at + min(at, extra)) for at in (index, index + 1)))

    def of(self, whole: Tensor, index: int) -> Tensor:
        planes = self.planes(whole.shape, index)
        return whole.narrow(self.dim, planes.start, len(planes))

    def shares(self, layer: Layer) -> bool:
        """Whether ranks divide the layer's work. Otherwise each does all of it."""
        return self.cuts(layer.before) and self.cuts(layer.after)

    def work(self, layers: Sequence[Layer]) -> float:
        """That of the first rank, which has the most. A halo's plane meets about a third of a kernel."""
        total = 0.0
        for layer in layers:
            planes = len(self.planes(layer.before, 0)) + sum(layer.reach(self.axis)) / 3
            total += layer.work * (planes / layer.before[self.dim] if self.shares(layer) else 1)
        return total


def _possible(layers: Sequence[Layer], ranks: int) -> Iterator[Slabs]:
    for axis in range(3):
        extents = sorted({shape[axis + 2] for layer in layers for shape in (layer.before, layer.after)}, reverse=True)
        for coarsest in (extent for extent in extents if extent >= ranks):
            slabs = Slabs(axis, coarsest, ranks)
            is_aligned = not any(extent % coarsest for extent in extents if extent >= coarsest)
            is_thick = all(
                len(slabs.planes(layer.before, ranks - 1)) >= max(layer.reach(axis))
                for layer in filter(slabs.shares, layers)
            )
            if is_aligned and is_thick and slabs.cuts(layers[0].before):
                yield slabs


def choose(layers: Sequence[Layer], ranks: int) -> Slabs:
    """The cut that leaves the busiest rank the least work. Gathering a small stage can even out the large ones."""
    best = min(_possible(layers, ranks), key=lambda slabs: slabs.work(layers), default=None)
    if best is None:
        raise refuse(f"a patch of {list(layers[0].before[2:])} into {ranks} slabs as thick as its kernels reach")
    return best
