"""Numbers in messages."""


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """`1 epoch`, `2 epochs`. Give `plural` where an s does not make it: `counted(n, "case is", "cases are")`."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
