"""The largest inputs that are accepted. Each is well above real use, and stops a wrong header from filling memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.errors import UserError

MOST_VALUES = 2**31  # voxels times channels of one case, as stored and after resampling
MOST_CLASSES = 254  # labels are bytes, and 255 marks ignored voxels
MOST_CASES = 200_000
MOST_JSON_DEPTH = 100
MOST_ZIP_ENTRIES = 10_000
MOST_ZIP_GROWTH = 20  # unpacked size over packed size; weights hardly shrink
SMALL_ZIP_BYTES = 2**26  # what any zip may unpack to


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
