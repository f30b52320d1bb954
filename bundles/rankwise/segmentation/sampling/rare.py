"""Drawing more patches of the classes that few cases have.

Patches that are set aside for it come from the cases that have it. Its share is that of the foreground patches, divided
by the number of classes.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.core.engine.order import Order
from rankwise.core.ranks.seeds import derive
from rankwise.segmentation.data.checks import RARE_ONE_IN
from rankwise.segmentation.data.labels import Labels

# nnU-Net centres this share of its patches on a class, and deals it evenly among the classes that a case has.
CENTRED_SHARE = 1 / 3


class RareClasses:
    """A rare class is the centre of as many patches as it would be if every case had it.

    Args:
        values: the label values that each training case holds.
    """

    def __init__(self, labels: Labels, values: Sequence[Collection[int]]) -> None:
        self.names, self.cases = list(labels.classes), len(values)
        every = [
            [case for case, held in enumerate(values) if not {*members}.isdisjoint(held)]
            for members in labels.classes.values()
        ]
        self.holders = {at: cases for at, cases in enumerate(every) if 0 < len(cases) * RARE_ONE_IN <= len(values)}
        even = CENTRED_SHARE / max(sum(map(bool, every)), 1)
        self.shares = {at: even * (1 - len(cases) / len(values)) for at, cases in self.holders.items()}

    def describe(self) -> str:
        return "; ".join(
            f"{self.names[at]}, in {len(cases)} of {self.cases} training cases, gets {self.shares[at]:.1%} of them"
            for at, cases in self.holders.items()
        )

    def choose(self, usual: int, seed: int, order: Order) -> tuple[int, int | None]:
        """The case for the sample of this `seed`, in place of the `usual` one, and the class to centre it on."""
        if not self.holders:
            return usual, None
        random = np.random.RandomState(derive(seed, 3))
        left = random.random()
        for at, cases in self.holders.items():
            if (left := left - self.shares[at]) < 0:
                if order.shards > 1:  # a rank has only its own shard
                    cases = sorted({*cases}.intersection(next(s for s in order.shard_cases if usual in s)))
                return (cases[random.randint(len(cases))], at) if cases else (usual, None)
        return usual, None


def centred_on(case: Mapping[str, Any], at: int | None) -> Mapping[str, Any]:
    """A preprocessed case that tells `RandPatchd` to centre its patch on a class, unless resampling has erased that."""
    present = [] if at is None else list(case.get("foreground_class_indices", ()))
    return {**case, "centres": [case["foreground"][present.index(at)]]} if at in present else case
