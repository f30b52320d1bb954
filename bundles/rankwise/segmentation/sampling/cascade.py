"""Teaching one network both stages of a `cascade`: some samples are coarse, and most of the rest show the anatomy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.core.cache.codec import Boxed
from rankwise.core.ranks.seeds import derive
from rankwise.segmentation.transforms.sample import arrays, on_grid

# The rest are drawn as without a cascade, so that the fine stage can also reject what the coarse one mistakes.
COARSE_SHARE, CENTRED_SHARE = 0.25, 0.5


def every(volume: Any, steps: Sequence[int], firsts: Sequence[int] = (0, 0, 0)) -> Any:
    """A view of every `steps`-th voxel along the last three axes."""
    if not isinstance(volume, Boxed):
        return volume[(..., *(slice(first, None, step) for first, step in zip(firsts, steps, strict=True)))]
    ahead = np.subtract(firsts, volume.corner)
    sides = [len(range(first, side, step)) for first, side, step in zip(firsts, volume.shape[1:], steps, strict=True)]
    inside = every(volume.inside, steps, (ahead % steps).tolist())
    return Boxed(inside, (-(ahead // steps)).tolist(), (volume.shape[0], *sides))


def for_a_stage(case: Mapping[str, Any], steps: Sequence[int], seed: int) -> Mapping[str, Any]:
    """A preprocessed case as the sample of this `seed` sees it. A coarse one lacks the notes on voxels' places."""
    random = np.random.RandomState(derive(seed, 5))
    if (draw := random.random()) < COARSE_SHARE:
        firsts = random.randint(np.minimum(steps, case["image"].shape[1:])).tolist()
        coarse = {key: every(volume, steps, firsts) for key, volume in on_grid(case, 3).items()}
        return {"name": case.get("name"), **arrays(case), **coarse}
    return {"centres": case.get("foreground"), **case} if draw < COARSE_SHARE + CENTRED_SHARE else case
