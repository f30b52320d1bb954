"""Recognising what kind of source this is."""

from pathlib import Path

from rankwise.errors import UserError
from rankwise.segmentation.data import kinship, lists
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.unconverted import tables_of_structures
from rankwise.wording import counted
from rankwise_tools.convert import bids, coding, dicom_index, dicom_studies, folders, pairing, table, tree
from rankwise_tools.convert.model import Findings, listed
from rankwise_tools.convert.volumes import complete_label_maps

TABLES = (".csv", ".tsv", ".txt")


def _in_tree(root: Path, processes: int) -> Findings:
    findings, unreadable = Findings("folders of masks"), list[Path]()
    files = tree.files_below(root, unreadable)
    for folder in unreadable:
        findings.fail("source", f"{folder} may not be read. Correct its permissions.")
    volumes = list(filter(tree.is_volume, files))
    named = bids.files_among(root, volumes, processes)
    if any(file.is_mask for file in named):
        findings.layout = "BIDS"
        bids.add_examinations(root, named, processes, findings)
        return findings
    patients = dicom_index.index([path for path in files if not tree.is_volume(path)], processes, findings)
    if not any(patient.annotations for patient in patients):
        series = [series for patient in patients for series in patient.series]
        folders.add_examinations(root, volumes, series, processes, findings)
    if patients and not findings.examinations:
        findings.layout = "DICOM"
        if volumes:
            findings.layout += f" (not used: {counted(len(volumes), 'file')} in other formats)"
        dicom_studies.add_examinations(patients, findings)
    return findings


def find(source: Path, processes: int) -> Findings:
    if source.is_file() and source.suffix.lower() not in (*TABLES, *lists.WORKBOOKS):
        raise UserError(f"{source} is a file, but no table. Pass the folder that holds the images and their labels.")
    if source.is_file() and source.suffix.lower() in lists.WORKBOOKS:
        raise UserError(f"{source} is a workbook. Save its sheet as CSV.")
    tables = [source] if source.is_file() else tables_of_structures(source)
    if len(tables) > 1:
        raise UserError(f"{source} holds several tables of cases: {listed(t.name for t in tables)}. Pass one of them.")
    if tables:
        table.add_examinations(tables[0], processes, findings := Findings(f"the table {tables[0].name}"))
    else:
        findings = _in_tree(source, processes)
        pairing.drop_repeated_maps(findings, processes)
        pairing.follow_split(source, findings)
        if not findings.layout.startswith("DICOM"):
            findings.layout += pairing.described(source, findings.examinations)
    complete_label_maps(findings.examinations)
    coding.tell_apart(findings)
    return findings


def group(findings: Findings, pattern: str | None) -> None:
    """Take patients from the cases' names, by `pattern` or as they plainly show. Training never sees these names."""
    labelled = [one for one in findings.examinations if one.annotations]
    cases = [Case(one.title, [], group=None if one.patient == one.title else one.patient) for one in labelled]
    kinship.assign_patients(cases, pattern)
    spelt: dict[str, str] = {}
    for examination, case in zip(labelled, cases, strict=True):
        if case.group:
            examination.patient = spelt.setdefault(kinship.plain_id(case.group), case.group)
