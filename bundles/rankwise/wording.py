"""Numbers in messages, and people's names for things."""

import re
import unicodedata


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """`1 epoch`, `2 epochs`. Give `plural` where an s does not make it: `counted(n, "case is", "cases are")`."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def plain_name(name: str) -> str:
    """The name of a class or a channel, less what people vary without meaning anything by it."""
    return re.sub(r"[\s_]+|-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())
