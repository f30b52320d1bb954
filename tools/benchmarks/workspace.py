"""The benchmarks' data, made once and kept in `$RANKWISE_BENCH_DIR`, and the settings that all sides share.

They take about 2 GB, in `runs/bench` by default. `$RANKWISE_TEST_DATA` holds the public data, and
`$RANKWISE_NNUNET_PYTHON` is an interpreter that has `nnunetv2`; left out, `make bench` creates one.
"""

import json
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import call, usable_cores
from rankwise_tools.data import phantoms

ROOT = Path(__file__).parent.parent.parent
BRATS_CASES = 22
# A task is a dataset in nnU-Net's raw layout, which every side can read, with the network and batch to use on it.
Task = dict[str, Any]


def folder() -> Path:
    path = Path(os.environ.get("RANKWISE_BENCH_DIR", ROOT / "runs" / "bench")).absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def scratch() -> Iterator[Path]:
    """On the same disk as the data: the system's temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=folder()) as path:
        yield Path(path)


def kept(name: str, make: Callable[[Path], object]) -> Path:
    path = folder() / name
    if not path.exists():
        with scratch() as partial:
            make(partial / "made")
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial / "made").rename(path)
    return path


def brats(cases: int = BRATS_CASES) -> Path:
    """Phantoms of BraTS's size, in BraTS 2021's layout."""
    return kept(f"brats_{cases}", lambda path: phantoms.write_brats(path, cases))


def _write_raw(path: Path, cases: dict[str, list[Path]], channels: list[str], classes: int) -> None:
    """`cases` has the files of each case's channels, and then that of its label."""
    for part in ("imagesTr", "labelsTr"):
        (path / part).mkdir(parents=True)
    for name, (*images, label) in cases.items():
        for channel, image in enumerate(images):
            shutil.copyfile(image, path / "imagesTr" / f"{name}_{channel:04d}.nii.gz")
        shutil.copyfile(label, path / "labelsTr" / f"{name}.nii.gz")
    description = {
        "channel_names": dict(enumerate(channels)),
        "labels": {"background": 0, **{f"class_{value}": value for value in range(1, classes)}},
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    (path / "dataset.json").write_text(json.dumps(description))


def _decathlon_cases(root: Path) -> dict[str, list[Path]]:
    labels = sorted(root.glob("labelsTr/[!.]*.nii.gz"))
    return {label.name.removesuffix(".nii.gz"): [root / "imagesTr" / label.name, label] for label in labels}


def _small_volumes(raw: Path) -> Task:
    """nnU-Net's patch and network for Hippocampus."""
    return {"raw": raw, "channels": 1, "classes": 3, "patch": [40, 56, 40], "filters": [32, 64, 128, 256], "batch": 2}


def organs() -> Task:
    """20 phantoms of Hippocampus's size."""

    def make(path: Path) -> None:
        source = phantoms.write_decathlon(path.with_name("source"), 20, (33, 48, 33))
        _write_raw(path, _decathlon_cases(source), ["MRI"], 3)

    return _small_volumes(kept("raw/Dataset001_Organs", make))


def brains() -> Task:
    """Four phantoms of BraTS's size, with nnU-Net's patch and network for BraTS."""

    def make(path: Path) -> None:
        source = phantoms.write_brats(path.with_name("source"), 4, "brats2023")
        kinds = phantoms.BRATS_2023_NAMES.values()
        cases = {
            f"brain_{index}": [case / f"{case.name}-{kind}.nii.gz" for kind in kinds]
            for index, case in enumerate(sorted(source.iterdir()))
        }
        _write_raw(path, cases, list(phantoms.BRATS_CONTRASTS), 4)

    raw, filters = kept("raw/Dataset002_Brains", make), [32, 64, 128, 256, 320, 320]
    return {"raw": raw, "channels": 4, "classes": 4, "patch": [128] * 3, "filters": filters, "batch": 2}


def _striped(name: str, shape: tuple[int, ...], spacing: tuple[float, ...], classes: int) -> Path:
    def make(path: Path) -> None:
        cases = {}
        for index in range(4):
            image, label = phantoms.organ(index, shape)
            stripes = (label > 0) * (1 + np.arange(shape[1])[:, None] % (classes - 1)).astype(np.uint8)
            files = cases[f"abdomen_{index}"] = [path.with_name(f"{index}_{kind}.nii.gz") for kind in ("ct", "label")]
            for file, array in zip(files, (image, stripes), strict=True):
                phantoms.save(file, array, np.diag([*spacing, 1.0]))
        _write_raw(path, cases, ["CT"], classes)

    return kept(f"raw/{name}", make)


def bodies() -> Task:
    """Four CT phantoms at 3 mm, with the patch and network of TotalSegmentator's fast model."""
    raw, filters = _striped("Dataset006_Bodies", (40, 72, 40), (3.0, 3.0, 3.0), 25), [32, 64, 128, 256, 320]
    return {"raw": raw, "channels": 1, "classes": 25, "patch": [128, 112, 112], "filters": filters, "batch": 2}


def abdomens(small: bool) -> Task:
    """Four CT phantoms with BTCV's spacing and classes, and the published Swin UNETR or a small one."""
    shape, patch, width = ((40, 72, 40), [32, 64, 32], 12) if small else ((192, 176, 144), [96] * 3, 48)
    raw = _striped(f"Dataset00{5 if small else 3}_Abdomens", shape, (1.5, 1.5, 2.0), 14)
    return {"raw": raw, "channels": 1, "classes": 14, "patch": patch, "feature_size": width, "batch": 2}


def public(name: str) -> Path:
    data = Path(os.environ.get("RANKWISE_TEST_DATA", "."), name)
    if not data.is_dir():
        raise SystemExit(f"Set RANKWISE_TEST_DATA to a folder that holds {name}.")
    return data


def hippocampus_source() -> Path:
    return public("Task04_Hippocampus")


def hippocampus() -> Task:
    cases = _decathlon_cases(hippocampus_source())
    return _small_volumes(kept("raw/Dataset004_Hippocampus", lambda path: _write_raw(path, cases, ["MRI"], 3)))


def nnunet_preprocessed(task: Task) -> Path:
    return kept(
        f"nnunet/{task['raw'].name}", lambda path: call("nnunet", "preprocess", None, task=task, preprocessed=path)
    )


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def machine() -> dict[str, Any]:
    import torch

    from rankwise.core.ranks.resources import has_native_bf16

    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "cpu": names[0].partition(":")[2].strip() if names else platform.machine(),
        "cores": len(usable_cores()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "native_bf16": has_native_bf16(torch.device("cpu")),
        "gpu": torch.cuda.get_device_name() if has_cuda() else None,
        "gpu_bytes": torch.cuda.get_device_properties(0).total_memory if has_cuda() else 0,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "monai": version("monai"),
    }
