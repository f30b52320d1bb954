"""Keeping a dataset's test cases out of training, under whatever name or path they turn up there."""

import os
from collections.abc import Collection, Mapping, Sequence

from rankwise.core.cache.entries import Store
from rankwise.segmentation.data import seen
from rankwise.segmentation.data.kinship import plain_id
from rankwise.segmentation.data.listing import Case, Listing, Problem
from rankwise.segmentation.data.survey import Record, survey
from rankwise.wording import counted


def by_file(listing: Listing) -> set[str]:
    """The names of the cases that are made of test images' files."""
    files = {os.path.realpath(path) for case in listing.tests for path in case.image}
    return {case.name for case in listing.cases if files and files.issuperset(map(os.path.realpath, case.image))}


def among(listing: Listing, records: Mapping[str, Record], store: Store | None) -> set[str]:
    """The names of the cases that have a test case's files, voxels or patient. All ranks must call this."""
    present = [case for case in listing.tests if os.path.exists(case.image[0])]
    images = {one.identity for one in (survey(present, store) if present else ()) if isinstance(one, Record)}
    patients = {plain_id(case.group) for case in listing.tests if case.group}
    copies = seen.among(images, records)
    return by_file(listing) | copies | {c.name for c in listing.cases if c.group and plain_id(c.group) in patients}


def problems(tested: Collection[str], trained: Collection[str], cases: Sequence[Case]) -> list[Problem]:
    """`trained` are those of `tested` that the run which is being continued has trained on."""
    if not tested:
        return []
    count, names = counted(len(trained or tested), "case has", "cases have"), sorted(trained or tested)[:5]
    message = f"{count} the image or the patient of a test case, such as {names}. "
    if trained:
        message += "This run began with them, so they cannot test its model. A new run leaves them out."
    else:
        message += "They are not trained on. To train on them, take them out of the test cases."
    return [Problem("dataset", message, is_error=not trained and len(tested) == len(cases))]
