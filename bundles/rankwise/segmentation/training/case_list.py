"""An evaluator's `state.batch` and `state.output`."""

from collections.abc import Callable, Iterator, KeysView, Mapping
from concurrent.futures import Future
from typing import Any


class CaseList(list):
    """By position, the list of one dictionary that MONAI's handlers expect. By name, the case's own entries.

    `form` makes that dictionary when it is first used, since one-hot volumes are large.
    """

    def __init__(self, case: dict[str, Any], form: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        super().__init__([None])
        self.case, self.form = case, form

    def __iter__(self) -> Iterator[Any]:
        if super().__getitem__(0) is None:
            self[0] = self.form(self.case)
        return super().__iter__()

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return [*self][key]
        value = self.case[key]
        return value.result() if isinstance(value, Future) else value

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str):
            return super().__setitem__(key, value)
        if key in self.case:  # what was made of the old value is stale
            super().__setitem__(0, None)
        self.case[key] = value

    def __contains__(self, key: object) -> bool:
        return key in self.case

    def keys(self) -> KeysView[str]:
        return self.case.keys()

    def items(self) -> Iterator[tuple[str, Any]]:
        return ((key, self[key]) for key in self.case)

    def values(self) -> Iterator[Any]:
        return (self[key] for key in self.case)

    get = Mapping.get
