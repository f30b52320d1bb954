"""BraTS as it is downloaded: case folders, modality names and the three label codings."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from rankwise.data.listing import Case, Listing, Problem, composed, image_files, two_files, visible
from rankwise.errors import UserError
from rankwise.filenames import stem

LAYOUT = "BraTS case folders"
MODALITIES = ["FLAIR", "T1ce", "T1", "T2"]  # the order of the published Swin UNETR weights
DECATHLON_ORDER = ["FLAIR", "T1", "T1ce", "T2"]
SPELLINGS = {
    **dict.fromkeys(("flair", "t2f", "t2flair"), "FLAIR"),
    **dict.fromkeys(("t1ce", "t1c", "t1gd"), "T1ce"),
    **dict.fromkeys(("t1", "t1n", "t1w"), "T1"),
    **dict.fromkeys(("t2", "t2w"), "T2"),
}
# The values of (necrosis or non-enhancing core, oedema, enhancing tumour).
CODINGS = {"brats2021": (1, 2, 4), "brats2023": (1, 2, 3), "decathlon": (2, 1, 3)}
CAVITY = 4  # in post-treatment data with the 2023 names; it belongs to no region
PATIENT = re.compile(r"^(BraTS-[A-Za-z]+-\d+)-\d+$")


def modality(name: str) -> str | None:
    return SPELLINGS.get(re.sub(r"[\W_]", "", name.lower()))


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
            listing.problems.append(Problem(name, message))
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
    kept, assumed = [], False
    for case in listing.cases:
        names = [modality_of_file(path) for path in case.image]
        if not all(names):
            assumed |= len(case.image) == 1 and not declared
            names = declared or (list(DECATHLON_ORDER) if len(case.image) == 1 else [])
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
    if assumed:
        message = f"nothing names the channels; taking Decathlon's order, {DECATHLON_ORDER}. Else set --modality."
        listing.problems.append(Problem("dataset", message, is_error=False))
    listing.cases = kept
    listing.description = {**listing.description, "channel_names": list(wanted)}


def match_channels(listing: Listing, wanted: Sequence[str]) -> None:
    """Where any data names the `wanted` channels in another order, reorder them."""
    have, want = ([modality(name) or name.lower() for name in names] for names in (listing.channels or (), wanted))
    if have != want and sorted(have) == sorted(want) and len(set(want)) == len(want):
        for case in listing.cases:
            case.channels = [have.index(name) for name in want]


def _coding_by_names(listing: Listing) -> set[str]:
    labels = listing.description.get("labels")
    if isinstance(labels, dict):
        pairs = [(key, value) if isinstance(value, str) else (value, key) for key, value in labels.items()]
        oedema = [str(value) for value, name in pairs if "edema" in name.lower()]
        if oedema in (["1"], ["2"]):
            return {"decathlon"} if oedema == ["1"] else {"brats2021", "brats2023"}
    styles = {"t1ce": "brats2021", "t1c": "brats2023"}
    return {styles[word] for case in listing.cases for word in map(_last_word, case.image) if word in styles}


def recognise_coding(listing: Listing, values: Sequence[Collection[int]]) -> str:
    """The one coding that both the names and the label values of most cases allow."""
    by_names = _coding_by_names(listing)
    threes, fours = (sum(value in case for case in values) for value in (3, 4))
    if by_names == {"brats2023"} and threes:
        return "brats2023"
    by_values = {"brats2021"} if fours > threes else {"brats2023", "decathlon"} if threes > fours else set(CODINGS)
    possible = by_values & (by_names or set(CODINGS))
    if len(possible) != 1:
        raise UserError(
            f"The label coding is ambiguous: the names suggest {' or '.join(sorted(by_names)) or 'nothing'}, and the "
            f"values {sorted(set().union(*values))} suggest {' or '.join(sorted(by_values))}. Set label_coding to "
            "brats2021 (necrosis 1, oedema 2, enhancing 4), brats2023 (1, 2, 3) or decathlon (2, 1, 3)."
        )
    return possible.pop()
