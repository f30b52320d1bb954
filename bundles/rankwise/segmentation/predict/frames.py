"""Scans whose fourth axis is time. Each frame is a case of its own, until the masks are put together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.errors import UserError
from rankwise.segmentation.data.headers import timed, to_nifti
from rankwise.segmentation.data.images import InMemory, read_volume

Case = dict[str, Any]


def preprocessed(item: Mapping[str, Any], preprocessing: Callable) -> Case:
    """The first frame, with all of them in `frames`. A scan of one frame is an ordinary case."""
    sources = item["image"] if isinstance(item["image"], list) else [item["image"]]
    volumes = [read_volume(source) for source in sources]
    if len({*(counts := [len(volume.array) for volume in volumes])}) > 1:
        raise UserError(f"{sources} have {counts} frames. Give each channel the same ones.")
    frames = []
    for index in range(counts[0]):
        parts = [to_nifti(volume.array[index].astype(np.float32), volume.affine, volume.header) for volume in volumes]
        frame = {**item, "image": [InMemory(part) for part in parts]}
        if counts[0] > 1:
            frame["name"] = f"{item.get('name', 'image')}_frame{index}"
        frames.append({**preprocessing(frame), "source": frame})
    if len(frames) == 1:
        return frames[0]
    geometry = {**frames[0]["geometry"], "header": timed(volumes[0].header)}
    return {**frames[0], "geometry": geometry, "frames": frames}


def joined(case: Mapping[str, Any], frames: Sequence[Case]) -> Case:
    """The case with its frames' results along the fourth axis."""
    keys = [key for key in ("pred", "probabilities") if key in frames[0]]
    whole: dict[str, Any] = {key: np.stack([frame[key] for frame in frames], axis=3) for key in keys}
    views = [{**frame, **{key: whole[key][:, :, :, index] for key in keys}} for index, frame in enumerate(frames)]
    return {**case, **whole, "frames": views}
