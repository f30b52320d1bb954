"""Read weights in any published layout, and load them with an account of every tensor."""

import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankwise.errors import UserError
from rankwise.wording import counted

_EMBEDDING = "swinViT.patch_embed.proj.weight"
_SWIN_HEAD = "out.conv.conv.weight"
AUTOENCODER_MARK = "is_masked_autoencoder"  # a buffer


@dataclass(frozen=True)
class Weights:
    """The tensors of a file, under the names that our networks use.

    No file records how it merged patches, so `legacy_merging` follows from `layout`:

    | layout | recognised by | legacy |
    | --- | --- | --- |
    | `research segmentation` | a Swin network under `state_dict` | yes |
    | `research pre-training` | `swinViT.` beside `rotation_head.` and `conv.`, wrapped or bare | yes |
    | `swinvit encoder` | `patch_embed.` with no `swinViT.`, under `state_dict` or with `mlp.fc1` | yes |
    | `ssl encoder` | `encoder.patch_embed.` and `encoder.layers1.0.0.` | yes |
    | `masked autoencoder` | the tensor `is_masked_autoencoder` | no |
    | `state dict` | anything else, bare or under `state_dict` or `model` | no |

    A state dict can be of either kind, so one that is to predict needs a plan or the user's word.
    """

    tensors: dict[str, Tensor]
    layout: str
    legacy_merging: bool
    source: str = "the weights"
    skipped: tuple[str, ...] = ()  # Tensors that the layout says not to load.

    @property
    def is_autoencoder(self) -> bool:
        return self.layout == "masked autoencoder"

    @property
    def is_from_scripts(self) -> bool:
        """Whether it is a whole model as the Swin UNETR scripts save one."""
        return self.layout == "research segmentation"


@dataclass(frozen=True)
class LoadReport:
    """Names of tensors. `left_out` are the file's with no place in the network; `missing` are the reverse."""

    loaded: tuple[str, ...]
    adapted: tuple[str, ...]
    left_out: tuple[str, ...]
    missing: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"Loaded {counted(len(self.loaded), 'tensor')}, adapted {len(self.adapted)} to other input channels or "
            f"classes and left out {len(self.left_out)}; the file lacks {len(self.missing)} of the network's."
        )


def read_weights(path: str | Path) -> Weights:
    """Read a checkpoint without running any code that it may hold."""
    path = Path(path).expanduser()
    content = unpickle(path)
    wrapper = None
    if isinstance(content, Mapping):
        wrapper = next((key for key in ("state_dict", "model") if isinstance(content.get(key), Mapping)), None)
    state = content[wrapper] if wrapper else content
    items = state.items() if isinstance(state, Mapping) else ()
    tensors = {key: value for key, value in items if isinstance(key, str) and isinstance(value, Tensor)}
    if isinstance(content, Mapping) and "network_weights" in content:
        raise UserError(f"{path} is a checkpoint of nnU-Net. Run `rankwise import` on its model's folder first.")
    if not tensors:
        raise UserError(
            f"{path} holds no weights: expected a state dict, bare or under 'state_dict' or 'model'. "
            "From a run, use models/model.pt."
        )
    return _normalise(_unwrap(tensors), wrapper, str(path))


def unpickle(path: Path) -> Any:
    """All of a checkpoint, if it holds only tensors and plain values."""
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}. Give the path of a file, such as RUN/models/model.pt.")
    # The research scripts and nnU-Net save NumPy scalars, whose constructor moved in NumPy 2.
    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    kinds = ("float16", "float32", "float64", "int32", "int64", "bool", "str")
    allowed += [np.dtype, *(type(np.dtype(name)) for name in kinds)]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise UserError(f"{path} cannot be read: permission denied.") from error
    except Exception as error:  # A damaged file can fail in the unpickler with almost any type.
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise UserError(
                f"{path} holds a Python object ({refused[1]}), and loading that could run code. If you trust the "
                "file, load it yourself and save only the weights: torch.save(network.state_dict(), 'model.pt')."
            ) from error
        raise UserError(
            f"{path} is damaged, or is not a PyTorch state dict (TorchScript and ONNX exports are not). "
            "Download or copy it again."
        ) from error


def _unwrap(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the prefixes of DDP, `torch.compile` and the research scripts' wrapper."""
    for prefix in ("module.", "_orig_mod."):
        if all(key.startswith(prefix) for key in tensors):
            return _unwrap(_rename(tensors, f"^{re.escape(prefix)}", ""))
    # In other networks `backbone` may be a real submodule.
    return _rename(tensors, r"^backbone\.", "") if f"backbone.{_EMBEDDING}" in tensors else tensors


def _normalise(tensors: dict[str, Tensor], wrapper: str | None, source: str) -> Weights:
    def has(pattern: str) -> bool:
        return any(re.search(pattern, key) for key in tensors)

    if AUTOENCODER_MARK in tensors:  # its decoder has learnt to paint, and stays behind
        encoder = {key: value for key, value in tensors.items() if key.startswith(("encoder", "swinViT."))}
        return Weights(encoder, "masked autoencoder", False, source, tuple(k for k in tensors if k not in encoder))
    layout, skipped = "state dict", []
    if has(r"^encoder\.patch_embed\.") and has(r"^encoder\.layers1\.0\.0\."):
        # As in MONAI's `filter_swinunetr`: the file's decoder was trained to reconstruct, and stays behind.
        layout = "ssl encoder"
        skipped = [key for key in tensors if not re.match(r"encoder\.(patch_embed|layers\d)\.", key)]
        tensors = {key: value for key, value in tensors.items() if key not in skipped}
        tensors = _rename(_rename(tensors, r"^(encoder\.layers\d\.0)\.0\.", r"\1."), r"^encoder\.", "swinViT.")
    elif has(r"^patch_embed\.") and has(r"^layers1\.0\.blocks\."):
        if wrapper == "state_dict" or has(r"\.mlp\.fc1\."):
            layout = "swinvit encoder"
        tensors = _rename(tensors, r"^(?=patch_embed\.|layers\dc?\.)", "swinViT.")
    elif _EMBEDDING in tensors and has(r"^rotation_head\.") and has(r"^conv\."):
        layout = "research pre-training"
        tensors = _rename(tensors, r"^conv\.", "reconstruction_head.")
    elif _EMBEDDING in tensors and wrapper == "state_dict" and not has(r"^reconstruction_head\."):
        layout = "research segmentation"
    tensors = _rename(tensors, r"^(swinViT\..*\.mlp)\.fc([12])\.", r"\1.linear\2.")
    return Weights(tensors, layout, layout != "state dict", source, tuple(skipped))


def _rename(tensors: dict[str, Tensor], pattern: str, replacement: str) -> dict[str, Tensor]:
    return {re.sub(pattern, replacement, key): value for key, value in tensors.items()}


def swin_arguments(weights: Weights) -> dict[str, int]:
    """`feature_size` and `in_channels` of a Swin network, and `out_channels` if the weights have its head."""
    if _EMBEDDING not in weights.tensors:
        raise UserError(f"{weights.source} holds no Swin UNETR weights. Use it with the bundle that trained it.")
    feature_size, in_channels = weights.tensors[_EMBEDDING].shape[:2]
    arguments = {"feature_size": feature_size, "in_channels": in_channels}
    if _SWIN_HEAD in weights.tensors:
        arguments["out_channels"] = len(weights.tensors[_SWIN_HEAD])
    return arguments


def is_swin_v2(weights: Weights) -> bool:
    """Whether a convolutional block comes before each stage."""
    return any(key.startswith("swinViT.layers1c.") for key in weights.tensors)


def load_weights(
    network: nn.Module, weights: Weights, *, exact: bool, rearranged: Mapping[str, Tensor] | None = None
) -> LoadReport:
    """Copy `weights` into `network`, or raise a `UserError` and leave it untouched.

    With `exact`, for evaluation, the file must hold every tensor of the network in the same shape. Without, for
    fine-tuning, it may hold a part, and two differences are bridged. Filters for other input channels are shared out
    evenly, so that an image repeated in every channel gives the features that it gave before. Heads for another
    number of classes keep their initial values. `rearranged` are tensors that the caller has adapted already.
    """
    if exact and weights.is_autoencoder:
        raise UserError(f"{weights.source} is a masked autoencoder, and segments nothing. Fine-tune it as pretrained.")
    own, theirs = network.state_dict(), weights.tensors
    shared = [key for key in own if key in theirs]
    missing = [key for key in own if key not in theirs]
    rearranged = rearranged or {}
    adapted = [key for key in shared if key in rearranged or own[key].shape != theirs[key].shape]
    if not shared:
        raise UserError(
            f"No tensor in {weights.source} belongs to this {type(network).__name__}: the file has "
            f"{next(iter(theirs), None)!r} where the network has {next(iter(own), None)!r}. "
            "Set network_def to the network that it was trained with, or choose other weights."
        )
    inputs, classes = ends(network, theirs)
    state = {key: theirs[key] for key in shared if key not in adapted} | dict(rearranged)
    for key in (key for key in adapted if key not in rearranged):
        old, new = theirs[key], own[key]
        changes = {axis: pair for axis, pair in enumerate(zip(old.shape, new.shape, strict=False)) if len({*pair}) > 1}
        if old.ndim == new.ndim > 2 and changes == {1: inputs}:
            state[key] = (old.to(new.dtype).sum(1, keepdim=True) / new.shape[1]).expand_as(new)
        elif old.ndim != new.ndim or max(changes) > 1 or any(pair != classes for pair in changes.values()):
            raise _other_size(weights, own, key)
    if exact and missing:
        raise UserError(
            f"{weights.source} lacks {len(missing)} of the network's {len(own)} tensors, such as {missing[0]!r}. "
            "Set checkpoint to a fully trained model of this network; a part of one can only serve as pretrained."
        )
    if exact and adapted:
        (had, has), what = (inputs, "input channel") if inputs[0] != inputs[1] else (classes, "output channel")
        raise UserError(
            f"{weights.source} has {counted(had, what)}, but the network has {has}. "
            "Set checkpoint to a model of this task, or fine-tune this one by giving it as pretrained."
        )
    network.load_state_dict(state, strict=False)
    loaded = [key for key in shared if key not in adapted]
    left_out = [*weights.skipped, *(key for key in theirs if key not in own)]
    return LoadReport(tuple(loaded), tuple(adapted), tuple(left_out), tuple(missing))


def ends(network: nn.Module, theirs: Mapping[str, Tensor]) -> tuple[tuple[int, int], tuple[int, int]]:
    """(file's, network's) input channels and classes, from the first and last layers that both have."""
    layers = [
        (theirs[key].shape, layer.weight.shape, 1 if getattr(layer, "transposed", False) else 0)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.modules.conv._ConvNd | nn.Linear)
        and (key := f"{name}.weight".lstrip(".")) in theirs
        and theirs[key].ndim == layer.weight.ndim
    ]
    if not layers:
        return (0, 0), (0, 0)
    (old_first, new_first, _), (old_last, new_last, axis) = layers[0], layers[-1]
    return (old_first[1], new_first[1]), (old_last[axis], new_last[axis])


def _other_size(weights: Weights, own: Mapping[str, Tensor], key: str) -> UserError:
    theirs = weights.tensors
    if _EMBEDDING in own and _EMBEDDING in theirs and len(own[_EMBEDDING]) != len(theirs[_EMBEDDING]):
        size = len(theirs[_EMBEDDING])
        return UserError(
            f"{weights.source} is a Swin network of feature size {size}, but this one has {len(own[_EMBEDDING])}. "
            f"Set feature_size to {size}."
        )
    return UserError(
        f"{weights.source} is from a network of another size: {key!r} is {list(theirs[key].shape)} there and "
        f"{list(own[key].shape)} here. Keep its plan.json beside it, or set network_def to that network."
    )
