"""The files in `checkpoints/`: whole or absent, and loadable with `weights_only=True`.

A damaged one is renamed to `.damaged`, and the one before it is used. They are known by their exact names, so one that
a user has renamed is never deleted.
"""

import io
import logging
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rankwise.errors import UserError
from rankwise.files import atomic, serialise

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
KEPT = 3
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)


def snapshot(value: Any, place: str = "", copies: dict[Any, torch.Tensor] | None = None, deep: bool = True) -> Any:
    """A copy on the host that training can no longer change. Tensors under two names, as DynUNet's, stay one.

    Unless it is `deep`, tensors of more than one value are not copied.
    """
    copies = {} if copies is None else copies
    if isinstance(value, torch.Tensor):
        if not deep and value.numel() > 1:
            return value
        identity = (value.device, value.data_ptr(), value.shape, value.stride(), value.dtype)
        if identity not in copies:
            plain = value.detach().as_subclass(torch.Tensor)
            copies[identity] = plain.to("cpu", memory_format=torch.contiguous_format, copy=True)
        return copies[identity]
    if isinstance(value, Mapping):
        return {snapshot(key, place): snapshot(inner, f"{place}#{key}", copies, deep) for key, inner in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(snapshot(inner, place, copies, deep) for inner in value)
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return value.item()
    if type(value) not in PLAIN:
        raise UserError(
            f"The state_dict at {place.lstrip('#')} holds a {type(value).__name__}, which could not be loaded safely. "
            "Give it only tensors, numbers and text, in lists and dictionaries."
        )
    return value


def refuse_unless_finite(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not tensor.isfinite().all():
            raise UserError(f"The weight {name} is not finite, so nothing was saved. Lower the learning rate.")
    return weights


def newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step_{'[0-9]' * 9}.pt"), reverse=True)  # not a copy that a user has renamed


def save(folder: Path, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with atomic(folder / f"step_{state['step']:09d}.pt") as file:
        file.write(serialise({"format_version": FORMAT_VERSION, **state}))
    for old in newest_first(folder)[KEPT:]:
        old.unlink()


def parse(payload: bytes) -> dict[str, Any]:
    return dict(torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True))


def _version(payload: bytes) -> int | None:
    """None for a damaged checkpoint. `torch.load` alone would not compare the archive's checksums."""
    try:
        if zipfile.ZipFile(io.BytesIO(payload)).testzip() is None:
            return int(parse(payload)["format_version"])
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError, TypeError):
        pass
    return None


def newest_sound(folder: Path) -> bytes | None:
    """The newest checkpoint that is whole, or None if there is none at all. Damaged newer ones are set aside."""
    paths = newest_first(folder)
    for position, path in enumerate(paths):
        payload = path.read_bytes()
        version = _version(payload)
        if version is None:
            continue
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, from a newer rankwise. Upgrade rankwise.")
        for damaged in paths[:position]:
            logger.warning("The checkpoint %s is damaged; falling back to %s.", damaged, path.name)
            damaged.replace(damaged.with_suffix(".damaged"))
        return payload
    if paths:
        raise UserError(f"All checkpoints in {folder} are damaged. Restore one, or delete them to start over.")
    return None
