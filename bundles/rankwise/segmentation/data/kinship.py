"""Which cases cannot test each other: the scans of one patient, and the copies of one image.

Names plainly share a patient if they are BraTS 2023's, have a word such as `patient001_`, `sub-01_ses-`, `_frame` or
`_visit`, or a date, or are many numbers that each go on in a few ways, as `17_ED` and `17_ES` do.
"""

import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from rankwise.errors import UserError
from rankwise.segmentation.data import brats
from rankwise.segmentation.data.listing import Case

FEWEST_PATIENTS = 5  # fewer groups of names are more often sites or years
PATIENT_WORD = re.compile(r"(?<![a-z])(?:sub-|(?:patient|participant|subject|subj|sub|pat|pt)[-_ ]?(?=\d))", re.I)
VISIT_WORD = re.compile(r"[-_. ](?:session|ses|frame|visit|timepoint|tp|baseline|follow-?up)(?![a-z])", re.I)
DATE = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|\d\d[-_.]\d\d[-_.](?:19|20)\d\d"
UP_TO_A_NUMBER = r"^(\D*\d+|.+)", r"^(\D*\d+\D+\d+|.+)"


def plain_id(patient: str) -> str:
    """Less what typing and spreadsheets vary: case, spaces, signs other than between digits, and leading zeros."""
    text = unicodedata.normalize("NFKC", patient).casefold()
    text = re.sub(r"[\W_]+", "-", re.sub(r"(?<!\d)[\W_]+|[\W_]+(?![\W_]*\d)", "", text))
    return re.sub(r"(?<!\d)0+(?=\d)", "", text) or patient


def token(patient: str) -> str:
    """What stands for a patient in a record, in place of the id."""
    return hashlib.sha256(plain_id(patient).encode(errors="replace")).hexdigest()[:16]


def assign_patients(cases: Sequence[Case], pattern: str | None) -> None:
    """Set each case's `group` from `pattern`: its first group in parentheses, or else all that it matches.

    Without a pattern, cases whose patient is not given get the one that their names plainly show.
    """
    try:
        expression = re.compile(pattern) if pattern else brats.PATIENT
    except re.error as error:
        raise UserError(f"group_pattern {pattern!r} is not a regular expression: {error}. Correct it.") from error
    for case in cases:
        found = expression.search(case.name)
        if pattern and not found:
            raise UserError(f"group_pattern {pattern!r} does not match the case {case.name}. Make it match every case.")
        if found and (pattern or case.group is None):
            case.group = found[1 if expression.groups else 0]
    unknown = [case for case in cases if case.group is None]
    if not pattern and (apparent := apparent_pattern(sorted({case.name for case in unknown}))):
        assign_patients(unknown, apparent)


def join(new: Sequence[tuple[Case, str, Sequence[str]]], known: Sequence[Case], pattern: str | None) -> None:
    """Give each new case the `group` of an earlier one of its patient, by its first name or its patient's tokens."""
    before, added = {case.name for case in known}, {name for _, name, _ in new}
    apparent = [] if pattern else [apparent_pattern(sorted(names)) for names in (before, before | added, added)]
    patterns = [re.compile(one) for one in dict.fromkeys([pattern or brats.PATIENT.pattern, *apparent]) if one]

    def keys(name: str, tokens: Sequence[str]) -> list[tuple[str, str]]:
        found = filter(None, (expression.search(name) for expression in patterns))
        ids = [(one.re.pattern, plain_id(one[1 if one.re.groups else 0])) for one in found]
        return [*(("token", one) for one in tokens), *ids, ("name", name)]

    first: dict[tuple[str, str], Case] = {}
    for case in known:
        for key in keys(case.name, [*case.aliases, *([token(case.group)] if case.group else [])]):
            first.setdefault(key, case)
    for case, name, tokens in new:
        case.aliases = list(tokens)
        if kin := [other for key in keys(name, tokens) if (other := first.setdefault(key, case)) is not case]:
            case.group = next((other.group for other in kin if other.group), kin[0].name)
            for other in kin:
                other.group = other.group or case.group


def families(cases: Sequence[Case], images: Mapping[str, str]) -> dict[str, str]:
    """By case, the first case that its patient or its image ties it to, however indirectly. `images` are digests."""
    tied, first = DisjointSet(case.name for case in cases), dict[tuple[str, str], str]()
    for case in cases:
        for kind, key in (("patient", case.group and plain_id(case.group)), ("image", images.get(case.name))):
            if key:
                tied.merge(case.name, first.setdefault((kind, key), case.name))
    return {name: eldest for family in tied.subsets() for eldest in [min(family)] for name in family}


def _patterns_for(names: Sequence[str]) -> list[str]:
    """Values for `group_pattern`, made of the words that these names use. The plainest come first."""

    def words(expression: str | re.Pattern[str]) -> list[str]:
        """With any number of the same length in place of each."""
        found = {word.replace(".", r"\.") for name in names for word in re.findall(expression, name)}
        return sorted({re.sub(r"\d+", lambda digits: rf"\d{{{len(digits[0])}}}", word) for word in found})

    ids = "|".join(word + ("[^_]+" if word == "sub-" else r"\d+") for word in words(PATIENT_WORD))
    visits = "|".join([*words(VISIT_WORD), *words(rf"[-_. ](?:{DATE})(?!\d)")])
    days = "|".join(words(rf"^(?:{DATE})[-_. ](?=[A-Za-z])"))
    return [
        *([f"^({ids})", f"^(.*?(?:{ids})|.+)"] if ids else []),
        *([f"^(.+?)(?:{visits}|$)"] if visits else []),
        *([f"^(?:{days})?(.+)"] if days else []),
    ]


def apparent_pattern(names: Sequence[str]) -> str | None:
    """A `group_pattern` for names that plainly show that some share a patient."""
    found: list[tuple[bool, int, int, str]] = []
    for pattern in (*_patterns_for(names), *UP_TO_A_NUMBER):
        matches = [match for match in map(re.compile(pattern).search, names) if match]
        count = len({plain_id(match[1]) for match in matches})
        endings = [match.string[match.end(1) :] for match in matches]
        if pattern in UP_TO_A_NUMBER:  # no word says so, but many numbers each go on in a few ways, as in 17_ED, 17_ES
            is_plain = count >= FEWEST_PATIENTS and len({*endings}) < count
        else:
            after = f"[A-Za-z]|{DATE}" if count >= FEWEST_PATIENTS else "[A-Za-z]"
            are_numbered = all(re.search(r"\d", match[1]) for match in matches)
            is_plain = count**2 >= len(names) or (are_numbered and all(re.search(after, end) for end in endings))
        if len(matches) == len(names) and count > 1 and is_plain:
            found.append((pattern in UP_TO_A_NUMBER, count, len(found), pattern))
    return min(found)[-1] if found and min(found)[1] < len(names) else None
