"""The files in `checkpoints/`: whole or absent, and loadable with `weights_only=True`."""

import io
import logging
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rankwise.errors import UserError
from rankwise.files import atomic

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
KEPT = 3


def snapshot(value: Any, seen: dict[Any, torch.Tensor] | None = None) -> Any:
    """A copy on the host that training can no longer change. Tensors under two names, as DynUNet's, stay one."""
    seen = {} if seen is None else seen
    if isinstance(value, torch.Tensor):
        identity = (value.device, value.data_ptr(), value.shape, value.stride(), value.dtype)
        if identity not in seen:
            seen[identity] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return seen[identity]
    if isinstance(value, Mapping):
        return {key: snapshot(inner, seen) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(snapshot(inner, seen) for inner in value)
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def snapshot_weights(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    return refuse_unless_finite(snapshot(network.state_dict()))


def refuse_unless_finite(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not tensor.isfinite().all():
            raise UserError(f"The weight {name} is not finite, so nothing was saved. Lower learning_rate.")
    return weights


def loadable(state: Any, owner: str) -> Any:
    """A copy of a handler's state, as a later run will read it."""
    buffer = io.BytesIO()
    try:
        torch.save(snapshot(state), buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            f"The state_dict of the handler {owner} could not be loaded safely. "
            "Give it only tensors, numbers and text, in lists and dictionaries."
        ) from error


def serialise(value: Any) -> memoryview:
    """Through memory, because torch's own writer hides a full disk behind a RuntimeError."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()


def save_tensors(value: Any, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as file:
        file.write(serialise(value))


def newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step_{'[0-9]' * 9}.pt"), reverse=True)  # not a copy that a user has renamed


def save(folder: Path, state: dict[str, Any]) -> None:
    save_tensors({"format_version": FORMAT_VERSION, **state}, folder / f"step_{state['step']:09d}.pt")
    for old in newest_first(folder)[KEPT:]:
        old.unlink()


def parse(payload: bytes) -> dict[str, Any]:
    """A checkpoint of any released version, with all of today's keys."""
    saved = dict(torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True))
    if "settings" in saved:
        saved["settings"] = {"undrawn": {}, "ema_decay": None, **saved["settings"]}
    if saved["format_version"] == 1:
        saved |= {"tuning": {}, "skipped_steps": 0, "skipped_in_a_row": 0, "handlers": {}, "began_in_format_1": True}
    return {"batch_scale": 1, "samples_rare": False, "is_out_of_patience": False, **saved}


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
