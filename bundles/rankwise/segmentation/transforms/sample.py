"""What a sample holds, and how samples travel to a device and become a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankwise.core.cache.codec import Boxed
from rankwise.core.ranks.devices import send
from rankwise.errors import UserError

Sample = dict[str, Any]
# How the names end of arrays that are notes for other transforms, ours or MONAI's.
NOTES = ("foreground", "_start_coord", "_end_coord", "_indices")


def arrays(sample: Mapping[str, Any]) -> Sample:
    """The image, the label, and any other array or float, such as a weight map."""

    def is_data(key: str, value: Any) -> bool:
        is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
        return (is_numeric or isinstance(value, Tensor | Boxed | float)) and not str(key).endswith(NOTES)

    return {key: value for key, value in sample.items() if key in ("image", "label") or is_data(key, value)}


def on_grid(sample: Mapping[str, Any], axes: int) -> Sample:
    """The arrays that must move with the image: the label, and those that share its last `axes` sides."""
    grid = tuple(sample["image"].shape[-axes:])
    return {key: x for key, x in arrays(sample).items() if key == "label" or getattr(x, "shape", ())[-axes:] == grid}


def plain(value: Any) -> Any:
    """Tensors without metadata. An array is copied, since it may be a read-only view of the store."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    return torch.as_tensor(np.array(value) if isinstance(value, np.ndarray | Boxed) else value).as_subclass(Tensor)


def on_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: on_device(inner, device) for key, inner in value.items()}
    return send(value, device) if isinstance(value, Tensor) else value


def stack(samples: Sequence[Mapping[str, Any]]) -> Sample:
    """A batch: arrays stacked where the image is, and lists of the rest. A batch of one shares its sample's memory."""
    batch: Sample = {}
    first = next(plain(value) for key in ("image", "label") if (value := samples[0].get(key)) is not None)
    tensors = [on_device(plain(arrays(sample)), first.device) for sample in samples]
    for key in dict.fromkeys(key for sample in samples for key in sample):
        values = [own.get(key, sample.get(key)) for own, sample in zip(tensors, samples, strict=True)]
        batch[key] = _stacked(values) if all(key in own for own in tensors) else values
        if isinstance(batch[key], list) and any(key in on_grid(own, first.ndim - 1) for own in tensors if key in own):
            raise UserError(f"The samples of a step differ in the shape of {key!r}, or some lack it. Make them alike.")
    return batch


def _stacked(values: list[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    if len(values) == 1:
        return values[0][None]
    return torch.stack(values) if len({value.shape for value in values}) == 1 else values


def member(batch: Mapping[str, Any], index: int) -> Sample:
    """One sample, as views of the batch."""
    values = {key: member(value, index) if isinstance(value, Mapping) else value[index] for key, value in batch.items()}
    return {key: value for key, value in values.items() if value is not None or key == "name"}
