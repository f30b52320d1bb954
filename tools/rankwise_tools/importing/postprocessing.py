"""The post-processing that nnU-Net has chosen for a model, from its JSON file or else its pickle."""

import pickle
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.transforms.restore import FOREGROUND
from rankwise_tools.importing.plans import reading

KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"
REMEDY = "To import the model without it, pass --postprocessing false."


class _Integers:
    """Stands for NumPy's type of a label value."""

    def __init__(self, code: str, *_: Any) -> None:
        if code[0] not in "iu":
            raise ValueError(f"a label has the type {code}")

    def __setstate__(self, state: tuple) -> None:
        self.is_big_endian = state[1] == ">"


def _integer(kind: _Integers, raw: bytes) -> int:
    return int.from_bytes(raw, "big" if kind.is_big_endian else "little")


class _Names(pickle.Unpickler):
    """Imports nothing: a function comes as its name, which cannot be called."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("dtype", "scalar"):
            return _Integers if name == "dtype" else _integer
        return name if module == "nnunetv2.postprocessing.remove_connected_components" else f"{module}.{name}"


def _values(entry: Any) -> set[int]:
    if isinstance(entry, list | tuple):
        return {value for inner in entry for value in _values(inner)}
    return {int(entry)}


def _classes(functions: Any, arguments: Any, labels: Labels) -> list[str]:
    groups, names = {FOREGROUND: labels.values[1:], **labels.classes}, []
    for function, own in zip(functions, arguments, strict=True):
        values = _values(own.get("labels_or_regions", []))
        name = next((name for name, members in groups.items() if values == {*members}), None)
        if function != KEEP_LARGEST or name is None or own.get("background_label", 0) != 0:
            raise UserError(f"The post-processing {function} with {own} is unknown. {REMEDY}")
        names.append(name)
    return names


def read(path: Path, labels: Labels) -> list[str]:
    """The classes of which only the largest component is kept, in turn."""
    if path.suffix == ".json":
        with reading(path) as saved:
            return _classes(saved["postprocessing_fns"], saved["postprocessing_kwargs"], labels)
    try:
        with open(path, "rb") as file:
            functions, arguments = _Names(file).load()
        return _classes(functions, arguments, labels)
    except UserError:
        raise
    except Exception as error:  # A damaged file can fail in the unpickler with almost any type.
        raise UserError(f"{path} cannot be read as nnU-Net's post-processing without running code. {REMEDY}") from error
