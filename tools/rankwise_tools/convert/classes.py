"""From the names that people gave their structures to a dataset's classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwise.errors import UserError
from rankwise.limits import MOST_CLASSES
from rankwise.reading import read_json
from rankwise_tools.convert.model import listed


def folded(name: str) -> str:
    """Without case, spaces and punctuation. A break between digits stays, since PTV 5.4 is not PTV 54, as does a +."""
    text = unicodedata.normalize("NFKC", name).casefold()
    text = "".join(sign if sign == "+" or unicodedata.category(sign)[0] in "LMN" else " " for sign in text)
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split())) or name


def read_aliases(path: Path) -> dict[str, str]:
    """From each folded name to its class."""
    content = read_json(path)
    is_sound = isinstance(content, dict) and all(
        isinstance(names, list) and all(isinstance(name, str) for name in names) for names in content.values()
    )
    if not is_sound:
        raise UserError(f'{path} must list each class\'s other names, as in {{"Parotid_L": ["Lt Parotid", "LPG"]}}.')
    aliases: dict[str, str] = {}
    for own, names in content.items():
        for name in (own, *names):
            if folded(first := aliases.setdefault(folded(name), own)) != folded(own):
                raise UserError(f"{path} gives {name!r} to both {first} and {own}. Keep one.")
    return aliases


class Classes:
    """The classes that are asked for, or else all, in the order in which they first occur."""

    def __init__(self, asked: Sequence[str], aliases: dict[str, str]) -> None:
        self.asked, self.aliases = list(asked), aliases
        self.names = list(asked)
        self._values = {self._key(name): value for value, name in enumerate(asked, start=1)}
        if len(self._values) < len(asked):
            raise UserError(f"--classes has one class twice, or under two of its names: {listed(asked)}. Keep one.")

    def join(self, synonyms: Iterable[Sequence[str]]) -> None:
        """Make one class of each group of names, unless aliases speak of them or several are asked for."""
        for names in synonyms:
            asked = [name for name in names if folded(name) in self._values]
            if len(asked) < 2 and not {*map(folded, names)} & self.aliases.keys():
                self.aliases |= {folded(name): (asked or names)[0] for name in names}

    def _key(self, name: str) -> str:
        return folded(self.aliases.get(folded(name), name))

    def wants(self, name: str) -> bool:
        return self._key(name) in self._values if self.asked else self._key(name) != "background"

    def value(self, name: str) -> int:
        return self._values[self._key(name)]

    def require_among(self, names: Iterable[str]) -> None:
        found = dict.fromkeys(names)
        keys = set(map(self._key, found))
        if unknown := [name for name in self.asked if self._key(name) not in keys]:
            raise UserError(f"No case has {listed(unknown)}. Choose --classes among: {listed(sorted(found))}.")

    def settle(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Fix the classes, given the name of every structure in use. Return the spellings that each one has."""
        spellings: dict[str, Counter[str]] = {}
        for name in filter(self.wants, names):
            spellings.setdefault(self._key(name), Counter())[name] += 1
        if not self.asked:
            self.names = [self.aliases.get(key, counts.most_common(1)[0][0]) for key, counts in spellings.items()]
            self._values = {key: value for value, key in enumerate(spellings, start=1)}
        if len(self.names) > MOST_CLASSES:
            raise UserError(f"There are {len(self.names)} classes; the limit is {MOST_CLASSES}. Pick with --classes.")
        if taken := [name for name in self.names if folded(name) in ("background", "ignore")]:
            raise UserError(
                f"{taken[0]} has another meaning in dataset.json. Rename it with --aliases, or leave it out."
            )
        return {self.names[self._values[key] - 1]: list(counts) for key, counts in spellings.items()}
