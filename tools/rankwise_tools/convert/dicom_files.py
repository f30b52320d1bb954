"""The package's reading of DICOM files, as structure sets and segmentations use it."""

from rankwise.segmentation.dicom.files import *  # noqa: F403
