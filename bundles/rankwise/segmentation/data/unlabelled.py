"""The option `unlabelled`: which of its scans a run may learn from."""

import logging
from dataclasses import dataclass, replace

from rankwise.core.cache import fingerprint
from rankwise.core.cache.entries import Store
from rankwise.errors import UserError
from rankwise.segmentation.data import checks, held_out, kinship, layouts, seen
from rankwise.segmentation.data.listing import Case, Listing, Problem
from rankwise.segmentation.data.survey import Record, survey
from rankwise.wording import counted

logger = logging.getLogger(__name__)


@dataclass
class Unlabelled:
    """The cases that may be used, and their records. `digest` is of all that were given, so it serves every fold."""

    cases: list[Case]
    records: dict[str, Record]
    digest: str | None


def _of_patients(cases: list[Case], others: list[Case], pattern: str | None) -> set[str]:
    """The names of those `cases` that share a name or a patient with one of the `others`."""
    new, known = [replace(case) for case in cases], [replace(case) for case in others]
    tokens = ([kinship.token(case.group)] if case.group else [] for case in new)
    kinship.join([(case, case.name, own) for case, own in zip(new, tokens, strict=True)], known, pattern)
    patients = {kinship.plain_id(case.group) for case in known if case.group}
    return {case.name for case in new if case.group and kinship.plain_id(case.group) in patients}


def choose(
    scans: Listing,
    labelled: Listing,
    known: dict[str, Record],
    validation: list[Case],
    pattern: str | None,
    store: Store | None,
) -> Unlabelled:
    """Leave out what has a label already, and what would flatter a score. All ranks must call this.

    Args:
        known: the records of the `labelled` cases.
    """
    results = dict(zip((case.name for case in scans.cases), survey(scans.cases, store), strict=True))
    records = {name: result for name, result in results.items() if isinstance(result, Record)}
    unreadable = [Problem(name, result) for name, result in results.items() if isinstance(result, str)]
    checks.raise_errors(
        [*scans.problems, *unreadable, *checks.channel_counts(records, checks.usual_channel_count(known))]
    )
    tests = [] if layouts.are_unlabelled(labelled.tests) else labelled.tests  # those can give no score
    taken = [*known.values(), *held_out.read(replace(labelled, tests=tests), store)]
    left_out = seen.among({record.identity for record in taken if isinstance(record, Record)}, records)
    left_out |= _of_patients(scans.cases, [*validation, *tests], pattern)
    why = "have a labelled case's image, or the name or patient of a validation or test case"
    if not (cases := [case for case in scans.cases if case.name not in left_out]):
        raise UserError(f"All scans of the option unlabelled {why}. Give others, or leave it out.")
    if left_out:
        logger.warning("Left out %d of the unlabelled scans, such as %s: they %s.", len(left_out), min(left_out), why)
    logger.info("Training will also learn from %s.", counted(len(cases), "unlabelled scan"))
    digest = fingerprint.digest(sorted((name, record.image_digest) for name, record in records.items()))[:12]
    return Unlabelled(cases, {case.name: records[case.name] for case in cases}, digest)
