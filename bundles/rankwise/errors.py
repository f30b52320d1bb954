"""The two ways in which a run ends early on purpose."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A fault that the user can mend. The message names the file or option and the remedy, and needs no traceback."""


class Stopped(SystemExit):
    """The job was asked to stop. MONAI's wrappers let it through, and uncaught it ends the process quietly."""


def user_error_in(error: BaseException | None) -> UserError | None:
    """The `UserError` that caused `error`, if any: MONAI wraps whatever a component or transform raises."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error


@contextmanager
def memory_for(case: object) -> Iterator[None]:
    """Name the case that the host's memory cannot hold. ITK and torch raise a RuntimeError, as MONAI's wrappers do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if not (isinstance(cause, MemoryError) or re.search("(can't|Failed to) allocate memory|bad_alloc", str(cause))):
            raise
        raise UserError(
            f"{case} is too large for the memory that is free. Crop or downsample it, run fewer ranks on this "
            "machine, or ask for more memory (--mem)."
        ) from None
