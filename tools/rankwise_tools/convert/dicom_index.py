"""Reading the headers of a source's DICOM files, structures among them, in several processes."""

from collections.abc import Sequence
from pathlib import Path

from pydicom import uid

from rankwise.errors import UserError
from rankwise.segmentation.dicom import index as images
from rankwise.segmentation.dicom.index import Header, Patient
from rankwise_tools.convert import workers
from rankwise_tools.convert.model import Findings, listed
from rankwise_tools.convert.rtstruct import structure_sets_in
from rankwise_tools.convert.seg import segmentation_in

READERS: images.Readers = {
    uid.RTStructureSetStorage: structure_sets_in,
    **dict.fromkeys(images.SEGMENTATIONS, lambda dataset, path: [segmentation_in(dataset, path)]),
}
FILES_IN_BATCH = 250


def read_header(path: Path) -> Header | None:
    return images.read_header(path, READERS)


def index(files: Sequence[Path], processes: int, findings: Findings) -> list[Patient]:
    results = workers.in_batches(read_header, files, processes, "Reading headers", FILES_IN_BATCH)
    headers = [
        Header(path, fault=f"{path}: {result}") if isinstance(result, UserError) else result
        for path, result in zip(files, results, strict=True)
        if result
    ]
    for header in headers:
        if lines := [name for one in header.annotations[:1] for name in one.left_out]:
            findings.warn(header.patient, f"no class is made of points and open lines: {listed(lines)}.")
            header.annotations = [one for one in header.annotations if one.names]
    return images.patients_in(headers, lambda header, patient: findings.fail(patient or "source", header.fault))
