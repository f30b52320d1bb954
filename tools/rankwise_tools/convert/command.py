"""`rankwise convert`: reading its arguments. The work needs libraries that only the extra `formats` installs."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rankwise.errors import UserError
from rankwise_tools.arguments import count, switch

LIBRARIES = ("pydicom", "nrrd")
MOST_WORKERS = 8  # each holds a case in memory


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool) or value == "":
        raise UserError(f"--{name} needs a value. See rankwise convert --help.")
    return "" if value is None else str(value)


def _names(name: str, value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return list(map(str, value))
    text = _text(name, value).strip()
    words = text[1:-1].split(",") if text[:1] + text[-1:] == "[]" and "," in text else text.split(",")
    return [word for word in (word.strip().strip("'\"") for word in words) if word]


def convert(
    source: Any,
    output_dir: Any = None,
    series: Any = None,
    classes: Any = None,
    aliases: Any = None,
    annotations: Any = None,
    unite: Any = False,
    modality: Any = None,
    group_pattern: Any = None,
    num_workers: Any = None,
    dry_run: Any = False,
) -> Path | None:
    """Make a dataset in nnU-Net's layout from DICOM, mask files, Slicer's segmentations or BIDS.

    The source is never changed, and a second run does only what is left. The exit status is 1 if a case failed.

    Args:
        source: a folder, or a table with label_<name> columns.
        output_dir: the dataset's folder.
        series: the channels, as in CT or CT,PT: each a modality, or else part of a description.
        classes: the structures to use, as in Liver,Tumour. They take the values 1, 2, ..., later over earlier.
        aliases: a JSON file that lists each class's other names.
        annotations: use only the files of structures that have this text in their path or description.
        unite: join different drawings of one structure, instead of refusing the case.
        modality: the channels' names, where the files do not tell. CT is normalised as such.
        group_pattern: a regular expression that takes the patient from a case's name in the source.
        num_workers: how many cases to convert at once; left out, one for each core, up to 8.
        dry_run: show the cases, series and structures, and write nothing.
    """
    if missing := [name for name in LIBRARIES if not find_spec(name)]:
        raise UserError(f"convert needs {missing[0]}. In rankwise's folder, run: pip install '.[formats]'")
    import rankwise.segmentation.dicom  # noqa: F401  (before anything imports pydicom)
    from rankwise_tools.convert import conversion

    is_dry, folder = switch("dry_run", dry_run), _text("output_dir", output_dir)
    if not (folder or is_dry):
        raise UserError("Pass --output_dir with the folder to write, or --dry_run to see what there is.")
    if not os.path.exists(source):
        raise UserError(f"{source} does not exist. Pass the folder that holds the images and their labels.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    request = conversion.Request(
        source=Path(os.path.abspath(source)),
        output_dir=Path(folder) if folder else None,
        series=_names("series", series),
        classes=_names("classes", classes),
        aliases=_text("aliases", aliases),
        annotations=_text("annotations", annotations),
        unite=switch("unite", unite),
        modality=_names("modality", modality),
        group_pattern=_text("group_pattern", group_pattern),
        workers=min(cores, MOST_WORKERS) if num_workers is None else count("num_workers", num_workers),
    )
    (conversion.show if is_dry else conversion.run)(request)
    return None if is_dry else Path(folder).absolute()
