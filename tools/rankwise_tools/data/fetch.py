"""`rankwise fetch`: a task of the Medical Segmentation Decathlon, by MONAI's addresses and checksums."""

import hashlib
import tempfile
import urllib.request
from collections.abc import Collection
from http.client import HTTPException
from pathlib import Path
from typing import Any

from monai.apps import DecathlonDataset, extractall
from tqdm import tqdm

from rankwise.errors import UserError
from rankwise.reading import read_json
from rankwise_tools.terminal import close, typed

TIMEOUT_SECONDS = 60


def _task(word: str, tasks: Collection[str]) -> str:
    for task in tasks:
        number, _, organ = task.lower().partition("_")
        if word.lower() in (task.lower(), number, organ, number[4:], number[4:].lstrip("0")):
            return task
    raise UserError(f"The Decathlon has no task {word!r}. Give one of {', '.join(tasks)}.")


def _download(task: str, archive: Path) -> None:
    """MONAI's own function waits for ever on a silent server, and puts all of a large task in /tmp first."""
    url, digest = DecathlonDataset.resource[task], hashlib.md5(usedforsecurity=False)
    print(f"Downloading {url}", flush=True)
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            open(archive, "wb") as file,
            tqdm(desc=task, total=response.length, unit="B", unit_scale=True, disable=None) as bar,
        ):
            while block := response.read(2**20):
                digest.update(block)
                bar.update(file.write(block))
    except (OSError, HTTPException) as error:
        raise UserError(
            f"Cannot download {url} to {archive.parent.parent}: {getattr(error, 'reason', error)}. Check the network, "
            "https_proxy and the free space, or download and unpack it yourself."
        ) from None
    if digest.hexdigest() != DecathlonDataset.md5[task]:
        raise UserError(f"What came from {url} does not have MONAI's checksum, and was deleted. Try again.")


def fetch(task: str | int, output_dir: Any = None) -> Path:
    """Download a dataset of the Medical Segmentation Decathlon. Task04_Hippocampus is the smallest.

    Args:
        task: Task01_BrainTumour, Task02_Heart, Task03_Liver, Task04_Hippocampus, Task05_Prostate, Task06_Lung,
            Task07_Pancreas, Task08_HepaticVessel, Task09_Spleen or Task10_Colon. The number or the organ will do.
        output_dir: where to put the task's folder; left out, the present one.
    """
    if isinstance(output_dir, bool):
        raise UserError("--output_dir needs a folder.")
    task = _task(str(task), DecathlonDataset.resource)
    folder = Path(output_dir or "").expanduser().absolute() / task
    if not (was_there := folder.exists() and any(folder.iterdir())):
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder appears only once it is complete.
        with tempfile.TemporaryDirectory(prefix=f".{task}-", dir=folder.parent) as scratch:
            _download(task, archive := Path(scratch, f"{task}.tar"))
            extractall(archive, scratch)
            Path(scratch, task).rename(folder)
    about = read_json(folder / "dataset.json") if (folder / "dataset.json").is_file() else {}
    files = [folder / case[part] for case in about.get("training", ()) for part in ("image", "label")]
    if not (files and all(map(Path.is_file, files))):
        raise UserError(f"{folder} exists, but is not the whole task. Move it away, or choose another --output_dir.")
    result = f"{task} {'was there already' if was_there else 'has arrived'}, with {len(files) // 2} labelled cases."
    result += f" Its licence is {about['licence']}." if about.get("licence") else ""
    close(result, {"Data": folder}, [typed("train", folder, "--minutes", 20)])
    return folder
