"""The package's DICOM series, as the layouts of mask files use it."""

from rankwise.segmentation.dicom.series import Series as Series
