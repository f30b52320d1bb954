"""The one reader of DICOM images, on pydicom. Converting, predicting and writing back all go through it."""

import sys
from contextlib import suppress

# pydicom imports gdcm, which takes any folder called `dl` on the path for a module of Python 2, and fails.
if "pydicom" not in sys.modules:
    for name in [name for name in sys.modules if name.startswith("pydicom.")]:
        del sys.modules[name]  # left by MONAI's attempt
    theirs, sys.modules["dl"] = sys.modules.get("dl"), None  # type: ignore[assignment]
    with suppress(ImportError):
        import gdcm  # noqa: F401
    del sys.modules["dl"]
    sys.modules.update({"dl": theirs} if theirs else {})
