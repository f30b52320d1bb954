"""BraTS as it is downloaded: case folders, modality names and the label codings."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from rankwise.errors import UserError
from rankwise.filenames import stem
from rankwise.segmentation.data.listing import (
    Case,
    Listing,
    Problem,
    composed,
    image_files,
    plain_name,
    two_files,
    visible,
)

LAYOUT = "BraTS case folders"
MODALITIES = ["FLAIR", "T1ce", "T1", "T2"]  # the order of the published Swin UNETR weights
SPELLINGS = {
    **dict.fromkeys(("flair", "t2f", "t2flair"), "FLAIR"),
    **dict.fromkeys(("t1ce", "t1c", "t1gd"), "T1ce"),
    **dict.fromkeys(("t1", "t1n", "t1w"), "T1"),
    **dict.fromkeys(("t2", "t2w"), "T2"),
}
# The values of (necrosis or non-enhancing core, oedema, enhancing tumour).
CODINGS = {"brats2021": (1, 2, 4), "brats2023": (1, 2, 3), "decathlon": (2, 1, 3), "brats2024ped": (2, 4, 1)}
PAEDIATRIC, CYST = "brats2024ped", 3  # only that coding has cysts, which belong to the core
CAVITY = 4  # in post-treatment data with the 2023 names; it belongs to no region
PATIENT = re.compile(r"^(BraTS-[A-Za-z]+-\d+)-\d+$")
TASK = re.compile(r"BraTS[-_](MEN[-_]RT|GLI|MEN|MET|PED|SSA)", re.I)
# Kinds of scan that go by many names.
KINDS = {"CT": r"ct.*", "PET": r"pt|.*(pet|suv).*", "ultrasound": r"t?r?us|ultraso.*", "MR": r"(cine|c)?mri?"}
UNNAMED = (
    "nothing names its channels, and BraTS comes in several orders. State theirs with --modality, such as --modality "
    "FLAIR,T1,T1ce,T2 for Decathlon's, or in dataset.json, or end the name of each one's file in its modality. "
    "A Predictor also takes a list in the order of its plan.channels."
)
RADIOTHERAPY = (
    "BraTS-MEN-RT has one modality and one label, the target, so no BraTS coding fits it. "
    "Put its files in images/ and labels/, and use dynunet_ddp."
)


def modality(name: str) -> str | None:
    return SPELLINGS.get(re.sub(r"[\W_]", "", name.lower()))


def _task(name: str) -> str | None:
    return plain_name(found[1]).upper() if (found := TASK.search(name)) else None


def _last_word(path: str | Path) -> str:
    return re.split(r"[-_]", stem(path))[-1].lower()


def modality_of_file(path: str | Path) -> str | None:
    return modality(_last_word(path))


def has_named_files(case: Case) -> bool:
    return sorted(str(modality_of_file(path)) for path in case.image) == sorted(MODALITIES)


def _own_files(folder: Path) -> dict[str, list[Path]]:
    """A case folder's files by modality, and under `seg`. Other files, even `<case>_pred_seg`, are passed over."""
    files = image_files(folder)
    files += [file for sub in visible(folder) if sub.suffix == ".nii" and sub.is_dir() for file in image_files(sub)]
    parts = [(file, stem(file)[: -len(_last_word(file))].rstrip("-_")) for file in files if file.is_file()]
    prefixes = Counter(prefix for file, prefix in parts if modality(_last_word(file)))
    own = folder.name if folder.name in prefixes else max(prefixes, key=prefixes.__getitem__, default=None)
    found: dict[str, list[Path]] = {}
    for file, prefix in parts:
        if prefix == own and (kind := modality(_last_word(file)) or (_last_word(file) == "seg" and "seg")):
            found.setdefault(kind, []).append(file)
    lone = folder.name not in prefixes and (len(found) < 2 or any(prefixes[p] > 2 for p in {*prefixes} - {own}))
    return {} if lone else found


def find_case_folders(root: Path, labelled: bool, depth: int = 3) -> Listing:
    """Case folders in `root` or up to `depth` levels below it, as under HGG/ and LGG/."""
    listing = Listing(LAYOUT, [], {"modality": MODALITIES})
    if files := _own_files(root):
        name = composed(root.name)
        wanted = [*MODALITIES, "seg"] if labelled else MODALITIES
        if missing := [kind for kind in wanted if kind not in files]:
            message = f"{root} has no {' or '.join(missing)} file. Restore it, or move the folder out of the dataset."
            listing.problems.append(Problem(name, RADIOTHERAPY if _task(name) == "MENRT" else message))
        elif twice := [files[kind] for kind in wanted if len(files[kind]) > 1]:
            raise two_files(*twice[0][:2])
        else:
            label = str(files["seg"][0]) if labelled else None
            listing.cases.append(Case(name, [str(files[kind][0]) for kind in MODALITIES], label))
    elif depth > 0:
        for folder in filter(Path.is_dir, visible(root)):
            below = find_case_folders(folder, labelled, depth - 1)
            listing.cases += below.cases
            listing.problems += below.problems
    return listing


def order_modalities(listing: Listing, wanted: Sequence[str]) -> None:
    """Put every case's channels in the `wanted` order, by file name or else by the dataset's channel names."""
    declared = [modality(name) for name in listing.channels or ()]
    kept = []
    for case in listing.cases:
        names = [modality_of_file(path) for path in case.image]
        if not (any(names) or declared):
            listing.problems.append(Problem(case.name, UNNAMED))
            continue
        names = names if all(names) or not declared else declared
        if sorted(map(str, names)) != sorted(wanted):
            missing = ", ".join(name for name in wanted if name not in names) or "single file for each modality"
            remedy = "End each file's name in its modality, or state their order with --modality."
            listing.problems.append(Problem(case.name, f"found no {missing} among {case.image}. {remedy}"))
            continue
        order = [names.index(name) for name in wanted]
        if len(case.image) == len(wanted):
            case.image = [case.image[index] for index in order]
        else:
            case.channels = order
        kept.append(case)
    listing.cases = kept
    listing.description = {**listing.description, "channel_names": list(wanted)}


def comparable(name: str) -> str:
    """A channel's name in one spelling."""
    return modality(name) or plain_name(name)


def _comparable(names: Sequence[str]) -> list[str]:
    return [*map(comparable, names)]


def are_unnamed(comparable_names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"channel\d+", name) for name in comparable_names)


def _may_be_same(first: str, second: str) -> bool:
    """Of two comparable names: both are of one kind, or one is plain MR and the other may be a sequence of it."""
    kinds = {next((kind for kind in KINDS if re.fullmatch(KINDS[kind], name)), None) for name in (first, second)}
    return kinds == {"MR", None} or (len(kinds) == 1 and None not in kinds)


def follow_columns(listing: Listing) -> None:
    """A table's image columns name the channels. Where those have names already, each column goes to its own."""
    if not listing.channels:
        listing.description = {**listing.description, "channel_names": listing.columns}
    have, want = _comparable(listing.columns), _comparable(listing.channels or ())
    if len(have) == len({*have}) == len(want) == len({*want}):
        others = (index for index, name in enumerate(have) if name not in want)
        order = [have.index(name) if name in have else next(others) for name in want]
        for case in listing.cases + listing.tests:
            if len(case.image) == len(order):
                case.image = [case.image[index] for index in order]


def match_channels(listing: Listing, wanted: Sequence[str]) -> None:
    """Put any data's channels in a model's order, by the dataset's channel names or else by the files' names."""
    given = listing.channels or []
    have, want = _comparable(given), _comparable(wanted)
    if are_unnamed(have) or are_unnamed(want):
        have = []  # one side names nothing
    if len(have) == len(want) and have != want and not (sorted(have) == sorted(want) and len({*want}) == len(want)):
        if len(want) == 1 and _may_be_same(have[0], want[0]):
            return
        raise UserError(
            f"The data's channels are {given}, but the model's are {list(wanted)}. "
            "If they mean the same, use the model's names in dataset.json or --modality."
        )
    if len({*want}) < max(len(want), 2):  # names can settle no order
        return
    are_modalities, kept = all(map(modality, wanted)), []
    for case in listing.cases:
        names = have or [comparable(_last_word(path)) for path in case.image]
        if sorted(names) == sorted(want):
            case.channels = [names.index(name) for name in want] if names != want else case.channels
        elif are_modalities and len(names) == len(want) and all(map(modality, names)):
            message = f"its files are named as {names}, but the model takes {list(wanted)}. Give one of each."
            listing.problems.append(Problem(case.name, message))
            continue
        elif not have and sorted(want) == sorted(MODALITIES):
            listing.problems.append(Problem(case.name, UNNAMED))
            continue
        kept.append(case)
    listing.cases = kept


def _named_values(listing: Listing, pattern: str) -> list[str]:
    labels = listing.description.get("labels") or {}
    pairs = enumerate(labels) if isinstance(labels, list) else labels.items()
    values = [(key, entry) if str(key).isdigit() else (entry, key) for key, entry in pairs]
    return [str(value).strip("[]") for value, name in values if re.fullmatch(pattern, plain_name(str(name)))]


def _codings_by_label_names(listing: Listing) -> set[str]:
    possible = set(CODINGS)
    for place, pattern in ((1, r".*edema.*|ed|snfh"), (2, r"(gd)?enhancing.*|et")):
        if len(values := _named_values(listing, pattern)) == 1:
            possible = {coding for coding in possible if str(CODINGS[coding][place]) == values[0]}
    return possible


def recognise_coding(listing: Listing, values: Sequence[Collection[int]], trained: str | None = None) -> str:
    """The one coding that both the names and the label values of most cases allow. A model's is `trained`."""
    tasks = {_task(f"{case.name} {stem(case.image[0])}") for case in listing.cases}
    if "MENRT" in tasks:
        raise UserError(RADIOTHERAPY)
    threes, fours = (sum(value in case for case in values) for value in (3, 4))
    words = {_last_word(path) for case in listing.cases for path in case.image}
    styles = {"t1ce": {"brats2021"}, "t1c": {"brats2023", PAEDIATRIC}}
    by_files = set().union(*(styles[word] for word in words & {*styles})) or set(CODINGS)
    by_labels = _codings_by_label_names(listing)
    by_names = (by_labels & by_files) or by_labels
    if by_names == {PAEDIATRIC}:
        return PAEDIATRIC
    if PAEDIATRIC in by_names and tasks == {"PED"}:  # its editions differ in nothing but their labels
        if fours:
            return PAEDIATRIC
        raise UserError(
            "No case has label 4, so this may be BraTS-PED of 2023 or of 2024, whose values mean other things. Set "
            f"label_coding to brats2023 or brats2024ped.{f' The model was trained on {trained}.' if trained else ''}"
        )
    by_values = {"brats2021"} if fours > threes else {"brats2023", "decathlon"} if threes > fours else set(CODINGS)
    possible = (by_names & by_values) - {PAEDIATRIC}
    if by_names - {PAEDIATRIC} == {"brats2023"} and threes:
        may_be_oedema = PAEDIATRIC in by_names and ("PED" in tasks or not tasks & {"GLI", "MET"})
        possible = set() if fours and may_be_oedema else {"brats2023"}  # label 4 is a cavity only in those two tasks
    if len(possible) != 1:
        raise UserError(
            f"The label coding is ambiguous: the names allow {' or '.join(sorted(by_names)) or 'none'}, and the values "
            f"are {sorted(set().union(*values))}. Set label_coding to brats2021 (necrosis 1, oedema 2, enhancing 4), "
            "brats2023 (1, 2, 3, and cavity 4), decathlon (2, 1, 3) or brats2024ped (2, 4, 1, and cyst 3). "
            "One dataset cannot mix them."
        )
    return possible.pop()
