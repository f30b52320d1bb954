"""A dataset's label values, the classes that are scored, and the way from network outputs back to values."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rankwise.errors import UserError
from rankwise.limits import MOST_CLASSES
from rankwise.segmentation.data import brats
from rankwise.segmentation.data.listing import plain_name

IGNORED = 255
BACKGROUND = "background"


def _first_largest(logits: torch.Tensor) -> torch.Tensor:
    """`argmax(0)`, which torch does not vectorise on a CPU."""
    if logits.device.type != "cpu" or logits.dtype != torch.float32:
        return logits.max(dim=0).indices
    top, count = logits.amax(dim=0), len(logits)
    from_end, is_top = torch.zeros_like(top), torch.empty_like(top)
    for index, channel in enumerate(logits):
        torch.maximum(from_end, torch.eq(channel, top, out=is_top).mul_(count - index), out=from_end)
    return (count - from_end) % count


@dataclass
class Labels:
    """Inside rankwise a label is its index in `values`, whose first is the background.

    `classes` gives the values that make up each class. Where classes overlap, the network has a sigmoid output for
    each, and `paint` lists (output, value) pairs in the order in which they are painted; otherwise it is None and the
    network has a softmax output for each value. `empty_score` is the Dice of a class that is rightly absent; None
    leaves it out of means.
    """

    values: list[int]
    classes: dict[str, list[int]]
    paint: list[list[int]] | None = None
    ignore: int | None = None
    empty_score: float | None = None
    coding: str | None = None

    @classmethod
    def of_brats(cls, coding: str, cavity: bool = False) -> "Labels":
        core, oedema, enhancing = brats.CODINGS[coding]
        cyst = [brats.CYST] if coding == brats.PAEDIATRIC else []
        values = [0, core, oedema, enhancing, *cyst, *([brats.CAVITY] if cavity and coding == "brats2023" else [])]
        regions = {"TC": [core, enhancing, *cyst], "WT": [core, oedema, enhancing, *cyst], "ET": [enhancing]}
        return cls(values, regions, [[1, oedema], [0, core], [2, enhancing]], empty_score=1.0, coding=coding)

    @classmethod
    def of_dataset(cls, description: dict[str, Any], found: Collection[int]) -> "Labels":
        """From a Decathlon's or nnU-Net's `labels`, or with no such entry, from the values found."""
        declared = description.get("labels") or {str(value): f"label_{value}" for value in sorted(found)}
        classes: dict[str, list[int]] = {}
        for key, entry in enumerate(declared) if isinstance(declared, list) else declared.items():
            name, members = (entry, key) if str(key).lstrip("-").isdigit() and isinstance(entry, str) else (key, entry)
            try:
                numbers = [float(value) for value in (members if isinstance(members, list) else [members])]
            except (ValueError, TypeError):
                numbers = []
            if not (numbers and all(map(float.is_integer, numbers))):
                raise UserError(f"The label {name!r} has the value {members!r}. Give it a whole number.")
            values = list(map(int, numbers))
            if plain_name(str(name)) == BACKGROUND and values != [0]:
                raise UserError(f"The background has the value {members!r}. Recode the labels so that it is 0.")
            if values != [0]:
                classes[f"{name}_{values[0]}" if name in classes else str(name)] = values
        ignore = classes.pop("ignore", [None])[0]
        values = [0, *sorted({value for members in classes.values() for value in members} - {0})]
        if not 1 < len(values) <= MOST_CLASSES + 1:
            raise UserError(f"The labels have {len(values) - 1} classes. Use labels with 1 to {MOST_CLASSES}.")
        if all(len(members) == 1 for members in classes.values()):
            return cls(values, dict(sorted(classes.items(), key=lambda item: item[1])), ignore=ignore)
        order = [int(value) for value in description.get("regions_class_order", [])]
        if len(order) != len(classes):
            raise UserError("The labels are regions. Add regions_class_order to dataset.json, with a value for each.")
        strays = [name for name, value in zip(classes, order, strict=True) if value in {*values} - {*classes[name]}]
        if strays:
            raise UserError(f"regions_class_order paints {strays[0]} with a value outside it. Order it as `labels` is.")
        return cls([0, *sorted({*values, *order} - {0})], classes, [list(pair) for pair in enumerate(order)], ignore)

    @property
    def are_named(self) -> bool:
        return any(name != f"label_{members[0]}" for name, members in self.classes.items())

    def matched(self, theirs: "Labels", found: Collection[int]) -> "Labels":
        """A model's outputs, with the values that other data gives to their names. That data holds `found`."""
        if not (self.are_named and theirs.are_named):
            return self
        spelt = {plain_name(name): name for name in self.classes}
        named = {
            name if name in self.classes else spelt.get(plain_name(name), name): members
            for name, members in theirs.classes.items()
        }
        taken = {*theirs.values, theirs.ignore} - {None}
        ignore = theirs.ignore if theirs.ignore in found or self.ignore in taken else self.ignore
        is_strange = any({*members} & {*found} for name, members in named.items() if name not in self.classes)
        if (
            is_strange
            or len(named) < len(theirs.classes)
            or ((self.paint or theirs.paint) and not (self.paint and theirs.paint and {*named} == {*self.classes}))
        ):
            raise UserError(
                f"The classes {theirs.classes} cannot be matched by name with the model's, {self.classes}. "
                "If they mean the same, give them the model's names in dataset.json."
            )
        if named == self.classes:
            return replace(self, ignore=ignore)
        if theirs.paint:
            outputs = [list(self.classes).index(name) for name in named]
            paint = [[outputs[output], value] for output, value in theirs.paint]
            classes = {name: named[name] for name in self.classes}
            return replace(self, values=theirs.values, classes=classes, paint=paint, ignore=ignore)
        # A class that the data lacks keeps its value, unless that means something else there.
        spare = itertools.count(max(*self.values, *theirs.values, *found, ignore or 0) + 1)
        new = {members[0]: named[name][0] for name, members in self.classes.items() if name in named}
        new |= {value: next(spare) for value in self.values[1:] if value in taken and value not in new}
        classes = {name: [new.get(value, value) for value in members] for name, members in self.classes.items()}
        return replace(self, values=[new.get(value, value) for value in self.values], classes=classes, ignore=ignore)

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.paint else len(self.values)

    @property
    def output_names(self) -> list[str]:
        if self.paint:
            return list(self.classes)
        names = {members[0]: name for name, members in self.classes.items()}
        return [BACKGROUND, *(names.get(value, f"label_{value}") for value in self.values[1:])]

    def in_order(self, names: Sequence[str]) -> "Labels":
        """For a network whose outputs are these classes in that order."""
        classes = {name: self.classes[name] for name in names}
        if not self.paint:
            return replace(self, classes=classes, values=[0, *(members[0] for members in classes.values())])
        paint = [[names.index(self.output_names[output]), value] for output, value in self.paint]
        return replace(self, classes=classes, paint=paint)

    @property
    def class_indices(self) -> list[list[int]]:
        return [[self.values.index(value) for value in members] for members in self.classes.values()]

    def lacking(self, drawn: Collection[int]) -> list[str]:
        """The classes that have none of the values `drawn`. BraTS's regions are drawn wherever they exist."""
        return [name for name, members in self.classes.items() if not self.coding and {*members}.isdisjoint(drawn)]

    def drawn_outputs(self, undrawn: Collection[str]) -> list[bool]:
        """For each of the network's outputs, whether it is that of none of the classes `undrawn`."""
        if self.paint:
            return [name not in undrawn for name in self.classes]
        lacking = {value for name in undrawn for value in self.classes[name]}
        return [value not in lacking for value in self.values]

    def unknown(self, found: Collection[int], source: object) -> str | None:
        """What to say if `found` has values that these labels lack."""
        strange = sorted(set(found) - {*self.values, self.ignore})
        if not strange:
            return None
        remedy = "set label_coding" if self.coding else "add them to the dataset's labels"
        return (
            f"{source} holds the unknown label values {strange[:10]}; known are {self.values}. Correct it, or {remedy}."
        )

    def _is_own_index(self, array: np.ndarray) -> bool:
        """As most labels are, which spares looking up each voxel."""
        count = len(self.values)
        return array.dtype == np.uint8 and self.values == list(range(count)) and array.max(initial=0) < count

    def to_indices(self, array: np.ndarray) -> np.ndarray:
        """Map known values to bytes, in memory that does not grow with the number of classes."""
        if self._is_own_index(array):
            return array.copy(order="K")
        index = {value: position for position, value in enumerate(self.values)}
        if self.ignore is not None:
            index[self.ignore] = IGNORED
        if min(index) >= 0 and max(index) < 2**16:
            table = np.zeros(max(index) + 1, np.uint8)
            table[list(index)] = list(index.values())
            return table[array]
        indices = np.zeros_like(array, np.uint8)
        for value, position in index.items():
            indices[array == value] = position
        return indices

    def to_values(self, indices: np.ndarray) -> np.ndarray:
        if self._is_own_index(indices):
            return indices.copy(order="K")
        kind = next(
            k for k in (np.uint8, np.int16, np.int32) if np.array_equal(np.array(self.values).astype(k), self.values)
        )
        return np.array(self.values, kind)[indices]

    def decide(self, logits: torch.Tensor) -> torch.Tensor:
        """From (outputs, ...) logits to label indices."""
        if not self.paint:
            return _first_largest(logits).to(torch.uint8)
        indices = torch.zeros_like(logits[0], dtype=torch.uint8)
        for output, value in self.paint:
            indices.masked_fill_(logits[output] > 0, self.values.index(value))
        return indices
