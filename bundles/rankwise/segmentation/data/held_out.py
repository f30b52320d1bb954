"""Keeping a dataset's test cases out of training, under whatever name or path they turn up there.

Test images are read once for that, and a run stops if one cannot be. To pre-train on them on purpose, give their own
folder as `dataset_dir`.
"""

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


def same_files(listing: Listing, other: Listing) -> dict[str, list[Case]]:
    """By name, the cases of `other` that have a case's image files."""
    cases = {os.path.realpath(path): case for case in other.cases for path in case.image}
    files = {case.name: map(os.path.realpath, case.image) for case in listing.cases}
    return {name: [cases[path] for path in paths if path in cases] for name, paths in files.items()}


def follow(listing: Listing, labelled: Listing, has_begun: bool) -> None:
    """Give the images of a dataset what only its labelled listing may say: their patients, and the test cases."""
    own = same_files(labelled, listing)
    for case in labelled.cases:
        for same in own[case.name]:
            same.group = same.group or case.group
    listing.tests = [*{tuple(case.image): case for case in (*listing.tests, *labelled.tests)}.values()]
    doubts = [] if listing.doubts else labelled.doubts
    listing.problems += [Problem("dataset", doubt, is_error=not has_begun) for doubt in doubts]


def read(listing: Listing, store: Store | None) -> list[Record | str]:
    """The survey of the test cases whose files are there. All ranks must call this."""
    present = [case for case in listing.tests if os.path.exists(case.image[0])]
    return survey(present, store) if present else []


def unreadable(tests: Sequence[Record | str], has_begun: bool) -> list[Problem]:
    """A test image that is unknown may be among the training cases."""
    why = "A test image must be read, to keep its copies out of training."
    return [Problem("dataset", f"{why} {one}", is_error=not has_begun) for one in tests if isinstance(one, str)]


def among(listing: Listing, records: Mapping[str, Record], tests: Sequence[Record | str]) -> set[str]:
    """The names of the cases that have a test case's files, voxels or patient."""
    images = {one.identity for one in tests if isinstance(one, Record)}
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
