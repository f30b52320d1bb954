"""DICOM Segmentation, of the binary type, which viewers open most widely and in which segments may overlap."""

import highdicom as hd
import numpy as np
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

import rankwise
from rankwise.segmentation.dicom.files import item
from rankwise.segmentation.formats import codes
from rankwise.segmentation.formats.segmentation import MAKER, Segmentation
from rankwise.segmentation.formats.series import Series, short_name

SERIES_NUMBER = 900
# A class's name says nothing certain about its anatomy, so one without codes gets the most general.
TISSUE = Code("85756007", "SCT", "Tissue")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")


def _state_one_grid(series: Series) -> None:
    """highdicom copies the grid from the images, where it may be rounded slice by slice, or lack the true step."""
    plane, axes = series.planes[0], series.found.lps_affine[:3, :3]
    step = format_number_as_ds(abs(np.linalg.det(axes)) / float(np.linalg.norm(np.cross(axes[:, 0], axes[:, 1]))))
    orientation = item(ImageOrientationPatient=plane.get("PlaneOrientationSequence", "ImageOrientationPatient"))
    measures = item(
        PixelSpacing=plane.get("PixelMeasuresSequence", "PixelSpacing"), SliceThickness=step, SpacingBetweenSlices=step
    )
    if not series.is_even:
        del measures.SpacingBetweenSlices
    if plane.frame:
        shared = item(PlaneOrientationSequence=[orientation], PixelMeasuresSequence=[measures])
        plane.dataset.SharedFunctionalGroupsSequence = [shared]
    else:
        for image in series.images:
            image.update(orientation)
            image.update(measures)


def encode(found: Segmentation) -> bytes:
    series = Series(found)
    _state_one_grid(series)
    found = series.found
    layers, numbers = found.layers(), list(range(1, len(found.segments) + 1))
    if len(layers) == 1:
        pixels = found.painted(layers[0], numbers).T
    else:
        pixels = np.stack([segment.inside(found.mask).T for segment in found.segments], axis=-1).view(np.uint8)
    algorithm = hd.AlgorithmIdentificationSequence(MAKER, ARTIFICIAL_INTELLIGENCE, rankwise.__version__)
    descriptions = [
        hd.seg.SegmentDescription(
            *(number, short_name(segment.name), TISSUE, TISSUE, "AUTOMATIC", algorithm),
            display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
        )
        for number, segment in zip(numbers, found.segments, strict=True)
    ]
    for description, segment in zip(descriptions, found.segments, strict=True):
        description.update(codes.as_dicom(segment.codes, codes.SEG_TYPE))
    dataset = hd.seg.Segmentation(
        *(series.sources(), pixels, "BINARY", descriptions),
        omit_empty_frames=bool(pixels.any()),  # there must be a frame
        content_label="AUTOMATIC",
        **series.new_object(SERIES_NUMBER),
    )
    series.renumber(dataset)
    return series.to_bytes(dataset)
