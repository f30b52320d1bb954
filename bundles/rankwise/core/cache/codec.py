"""Items as JSON and arrays, so that nothing is ever unpickled."""

import enum
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys


class NotStorable(TypeError):
    """The item holds an object that only a pickle could keep."""


@dataclass
class Boxed:
    """A (C, x, y, z) array of `shape` that is zero outside `inside`, whose first voxel lies at `corner`."""

    inside: np.ndarray
    corner: list[int]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "Boxed | None":
        """None for anything but a volume of bytes of which this saves at least half."""
        if array.dtype != np.uint8 or array.ndim != 4 or array.size == 0:
            return None
        hits = [np.flatnonzero(array.max(axis=others)).tolist() for others in ((0, 2, 3), (0, 1, 3), (0, 1, 2))]
        inside = array[(slice(None), *(slice(at[0], at[-1] + 1) if at else slice(None) for at in hits))]
        return cls(inside, [at[0] for at in hits], array.shape) if 2 * inside.size <= array.size else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.zeros(self.shape, dtype or self.inside.dtype)
        sides = zip(self.corner, self.inside.shape[1:], strict=True)
        whole[(slice(None), *(slice(start, start + size) for start, size in sides))] = self.inside
        return whole


def encode(item: Any, paths: Sequence[str]) -> tuple[Any, list[np.ndarray]]:
    """`paths` are the item's source files. They are stored by position, so that a moved dataset keeps its entries."""
    arrays: list[np.ndarray] = []
    tidied = [_tidy(path) for path in paths]

    def keep(array: np.ndarray) -> int:
        if array.dtype.hasobject or array.dtype.names:
            raise NotStorable(f"an array of {array.dtype}")
        arrays.append(array)
        return len(arrays) - 1

    def walk(value: Any) -> Any:
        match value:
            case enum.Enum():
                return {"enum": [type(value).__module__, type(value).__name__, value.name]}
            case MetaTensor():
                if value.pending_operations:
                    raise NotStorable("a tensor with lazy operations pending")
                return {
                    "meta_tensor": [walk(value.as_tensor()), walk(dict(value.meta)), walk(value.applied_operations)]
                }
            case torch.Tensor():
                tensor = value.detach().cpu()
                plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
                return {"tensor": [keep(plain.numpy()), walk(tensor.dtype), str(value.device)]}
            case Boxed():
                return {"boxed": [keep(value.inside), value.corner, list(value.shape)]}
            case np.ndarray():
                return {"array": keep(value)}
            case np.generic():
                return {"scalar": keep(np.asarray(value))}
            case str() if value in paths:
                return {"source": paths.index(value)}
            case str() if value in tidied:
                return {"tidied_source": tidied.index(value)}
            case None | bool() | int() | float() | str():
                return value
            case dict():
                if TraceKeys.ID in value and TraceKeys.CLASS_NAME in value:
                    # `Invertd` matches transforms by id(), which means nothing in another process.
                    value = {**value, TraceKeys.ID: TraceKeys.NONE}
                return {"dict": [[walk(key), walk(inner)] for key, inner in value.items()]}
            case list():
                return [walk(inner) for inner in value]
            case torch.Size():
                return {"size": list(value)}
            case tuple() if not hasattr(value, "_fields"):
                return {"tuple": [walk(inner) for inner in value]}
            case slice():
                return {"slice": walk([value.start, value.stop, value.step])}
            case PurePath():
                return {"path": walk(str(value))}
            case bytes():
                return {"bytes": value.hex()}
            case torch.dtype():
                return {"torch_dtype": str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": str(value)}
            case np.dtype():
                return {"numpy_dtype": value.str}
            case type() if issubclass(value, np.generic):
                return {"numpy_type": np.dtype(value).str}
        raise NotStorable(f"a {type(value).__name__}")

    if isinstance(item, dict) and isinstance(label := item.get("label"), np.ndarray):
        item = {**item, "label": Boxed.of(label) or label}
    tree, kept = walk(item), arrays.copy()
    arrays.clear()  # `walk` refers to itself, so what it holds would live until a garbage collection
    return tree, kept


def _tidy(path: str) -> str:
    """A path as `LoadImage` records it."""
    return str(Path(os.path.expanduser(path)))


def decode(tree: Any, arrays: Sequence[np.ndarray], paths: Sequence[str], boxes: bool = False) -> Any:
    """NumPy arrays come back as they are given. Tensors are copied, since torch has no read-only ones.

    With `boxes`, an item's `label` that was stored as a box stays a `Boxed`.
    """

    def walk(node: Any) -> Any:
        if not isinstance(node, dict):
            return [walk(inner) for inner in node] if isinstance(node, list) else node
        ((kind, body),) = node.items()
        return readers[kind](body)

    def member(body: list[str]) -> Any:
        kind = getattr(sys.modules.get(body[0]), body[1], None)  # a cache never causes an import
        return kind[body[2]] if isinstance(kind, enum.EnumMeta) else body[2]

    def meta_tensor(body: list[Any]) -> MetaTensor:
        tensor = MetaTensor(walk(body[0]))
        tensor.meta, tensor.applied_operations = walk(body[1]), walk(body[2])
        return tensor

    def label(body: list[Any]) -> Boxed | np.ndarray:
        boxed = Boxed(arrays[body[0]], body[1], tuple(body[2]))
        return boxed if boxes else np.asarray(boxed)

    readers: dict[str, Any] = {
        "boxed": label,
        "enum": member,
        "meta_tensor": meta_tensor,
        "tensor": lambda body: torch.from_numpy(arrays[body[0]].copy()).view(walk(body[1])).to(body[2]),
        "array": lambda index: arrays[index],
        "scalar": lambda index: arrays[index][()],
        "source": lambda index: paths[index],
        "tidied_source": lambda index: _tidy(paths[index]),
        "dict": lambda pairs: {walk(key): walk(value) for key, value in pairs},
        "size": torch.Size,
        "tuple": lambda body: tuple(walk(body)),
        "slice": lambda body: slice(*walk(body)),
        "path": lambda body: Path(walk(body)),
        "bytes": bytes.fromhex,
        "torch_dtype": lambda name: getattr(torch, name),
        "device": torch.device,
        "numpy_dtype": np.dtype,
        "numpy_type": lambda name: np.dtype(name).type,
    }
    return walk(tree)
