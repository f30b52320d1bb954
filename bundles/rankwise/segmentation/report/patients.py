"""Which scored cases are of one patient. A patient is a list of case names, so no patient's id is written anywhere.

The first of these is used: `group_pattern`, the dataset, a table's `patient` column or what a run knew of its data, and
names that plainly show a patient. Otherwise each case counts as one.
"""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from rankwise import owned
from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise.segmentation.data import kinship
from rankwise.segmentation.data.listing import Case
from rankwise.wording import counted

FILE = "patients.json"

Patients = list[list[str]]


def of_cases(cases: Iterable[Case], names: Collection[str]) -> Patients:
    """Those of the cases with these names. Empty if the data does not say."""
    groups: dict[str, list[str]] = {}
    for case in cases:
        if case.group is not None and case.name in names:
            groups.setdefault(kinship.plain_id(case.group), []).append(case.name)
    return sorted(map(sorted, groups.values()))


def by_pattern(names: Collection[str], pattern: str | None) -> Patients:
    """As the option `group_pattern` has it. With None, as the names plainly show."""
    cases = [Case(name, []) for name in names]
    kinship.assign_patients(cases, pattern)
    return of_cases(cases, {*names})


def find(names: Sequence[str], recorded: Patients, pattern: str | None = None) -> tuple[dict[str, str], str]:
    """Each case's patient, named by its first case, and a sentence on how that is known."""
    how, wanted = "as the data gives them", {*names}
    recorded = [group for group in recorded if not wanted.isdisjoint(group)]
    if pattern or not recorded:
        recorded = by_pattern(names, pattern)
        pattern = pattern or kinship.apparent_pattern(names)
        how = f"found in their names by the pattern {pattern}" if pattern else "found in their BraTS names"
    patients = {name: {name} for name in names}
    for group in recorded:  # those of several runs may overlap
        merged = set().union(*(patients[name] for name in group if name in patients))
        patients |= dict.fromkeys(merged, merged)
    first = {name: min(own) for name, own in patients.items()}
    if not recorded:
        return first, "Nothing says which cases share a patient, so each counts as one."
    cases = counted(len(names), "case is", "cases are")
    return first, f"{cases} of {counted(len({*first.values()}), 'patient')}, {how}."


def write(folder: Path, patients: Patients) -> None:
    """Beside `cases.csv`."""
    if patients:
        owned.write_json(folder / FILE, patients)
    elif owned.receipt(folder / FILE):
        owned.remove(folder / FILE)


def read(folder: Path) -> Patients:
    patients = read_json(folder / FILE) if (folder / FILE).is_file() else []
    if not isinstance(patients, list) or not all(
        isinstance(group, list) and all(isinstance(name, str) for name in group) for group in patients
    ):
        raise UserError(f'{folder / FILE} is no list of patients. Write it as [["a_1", "a_2"], ...], or move it away.')
    return patients
