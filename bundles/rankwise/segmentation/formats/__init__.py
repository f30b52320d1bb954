"""Masks in formats other than NIfTI. Each module named in `report/outputs.py` has `encode(segmentation)`."""

import rankwise.segmentation.dicom  # noqa: F401  (before anything imports pydicom)
