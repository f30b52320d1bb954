"""How good the estimated Dice and the flags are: `python -m benchmarks.trust [DATASET ...] [--cases N]`.

A dataset's patients are split. A short `--quick` run trains on most, evaluating on others calibrates it, and a third
part was for choosing the estimator. All figures come from the fourth: each case as it is, and degraded in four ways.
Their blank margins are cut off first, since noise would make the network look at all of them.
"""

import argparse
import cProfile
import json
import pstats
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage
from scipy.stats import spearmanr

from benchmarks import degraded, workspace
from rankwise import Predictor
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.report import scores
from rankwise_tools import catalogue
from rankwise_tools.running.launch import bundle_command

PATIENTS = {
    "ACDC": {"calibration": 10, "choosing": 8, "test": 12},
    "OpenKBP": {"calibration": 16, "choosing": 14, "test": 20},
}
TWINS = ("patient074", "patient076")  # ACDC has the same images under both names
FOREIGN = ("ACDC", "OpenKBP", "CHAOS", "Task04_Hippocampus")
# All that the estimate and the flags add to a prediction, as (file, function).
ADDED = {("measures.py", "review")} | {
    ("evidence.py", name) for name in ("__init__", "listening", "note", "see", "evidence")
}


def write_parts(name: str, root: Path) -> None:
    source, cases = workspace.public(name), {}
    for label in sorted(source.glob("labelsTr/*.nii.gz")):
        cases[label.name.removesuffix(".nii.gz")] = label.name.removesuffix(".nii.gz").partition("_frame")[0]
    patients = sorted({*cases.values()} - {*TWINS})
    random.Random(0).shuffle(patients)
    part_of = {patients.pop(): part for part, count in PATIENTS[name].items() for _ in range(count)}
    part_of |= dict.fromkeys(patients, "train")
    for part in {*part_of.values()}:
        own = [case for case, patient in cases.items() if part_of.get(patient) == part]
        for file in (
            f"{kind}Tr/{case}{end}.nii.gz" for case in own for kind, end in (("images", "_0000"), ("labels", ""))
        ):
            (root / part / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, root / part / file)
        write_json(root / part / "dataset.json", read_json(source / "dataset.json") | {"numTraining": len(own)})


def calibrated(name: str, data: Path) -> Predictor:
    """The run is kept."""
    run = workspace.folder() / f"trust_{name}_run"

    def launch(task: str, **flags: Any) -> None:
        configs = catalogue.config_files("dynunet_ddp", task, quick=True)
        flags |= {"fold": "all", "cache_dir": workspace.folder() / "cache"}
        subprocess.run(bundle_command(configs, flags), check=True, stdout=sys.stderr)

    if not (model := run / "models/model.pt").is_file():
        launch("train", dataset_dir=data / "train", output_dir=run, epochs=16)
    if not any(Predictor.load(model).records):
        launch("evaluate", dataset_dir=data / "calibration", output_dir=run / "calibration", checkpoint=[str(model)])
    return Predictor.load(model)


def _read(path: Path) -> nib.Nifti1Image:
    """Without its file's name, by which a dataset of another modality would be refused."""
    image = nib.Nifti1Image.from_filename(path)
    return nib.Nifti1Image(image.get_fdata(dtype=np.float32), image.affine)


def scans(name: str, test: Path, most: int | None) -> Iterator[tuple[str, nib.Nifti1Image, np.ndarray | None]]:
    """Each one's kind, and its label where it has one. Past `most`, cases come only as they are."""
    for index, path in enumerate(sorted(test.glob("labelsTr/*"))):
        image, draws = _read(test / "imagesTr" / path.name.replace(".nii", "_0000.nii")), np.random.default_rng(index)
        box = ndimage.find_objects((image.get_fdata() > image.get_fdata().min()).astype(np.uint8))[0]
        image, truth = image.slicer[box], _read(path).get_fdata()[box].astype(np.uint8)
        yield "ordinary", image, truth
        for how in degraded.DEGRADATIONS if most is None or index < most else ():
            yield how.__name__, degraded.degrade(image, how, draws), truth
        if index in (0, 6):
            yield from ((f"foreign {kind}", one, None) for kind, one in degraded.empty(image, draws).items())
            yield from ((f"mistaken {kind}", one, None) for kind, one in degraded.mistaken(image).items())
    for other in (other for other in FOREIGN if other != name):
        for path in sorted(workspace.public(other).glob("imagesTr/[!.]*"))[-8::2]:
            yield f"foreign {other}", _read(path), None


def cost(predictor: Predictor, paths: list[Path]) -> dict[str, Any]:
    """The share of the processor's time, and whether the masks are those of a pass that nothing watches."""
    profile, are_same = cProfile.Profile(time.process_time), []
    for path in paths:
        mask = profile.runcall(predictor.review, path).mask
        with torch.no_grad():
            case = predictor.preprocessing({"image": [str(path)]})
            plain = predictor.postprocessing({**case, "pred": predictor._logits(case)})
        are_same.append(np.array_equal(mask.dataobj, plain["pred"]))
    stats: Any = pstats.Stats(profile)
    added = sum(times[3] for (file, _, function), times in stats.stats.items() if (Path(file).name, function) in ADDED)
    return {"share_of_time": added / stats.total_tt, "masks_unchanged": all(are_same)}


def run(name: str, most: int | None = None) -> dict[str, Any]:
    data = workspace.kept(f"trust_{name}", partial(write_parts, name))
    predictor, rows = calibrated(name, data), []
    for kind, image, truth in scans(name, data / "test", most):
        review = predictor.review(image)
        row: dict[str, Any] = {"kind": kind, "estimate": review.estimated_dice, "flags": review.flags}
        if truth is not None:
            by_class = scores.score_case(kind, np.asarray(review.mask.dataobj), truth, predictor.labels)
            row["dice"] = scores.summarise(by_class)["mean_dice"]
        print(json.dumps(row), file=sys.stderr, flush=True)
        rows.append(row)

    def flagged(chosen: Any) -> list[int]:
        own = [bool(row["flags"]) for row in rows if chosen(row)]
        return [sum(own), len(own)]

    estimates, dice = np.array([(row["estimate"], row["dice"]) for row in rows if "dice" in row]).T
    kinds = ["foreign", "mistaken", *dict.fromkeys(row["kind"] for row in rows)]
    return {
        "flagged": {kind: flagged(lambda row, kind=kind: row["kind"].startswith(kind)) for kind in kinds},
        "flagged_under_half": flagged(lambda row: row.get("dice", 1) < 0.5),
        "ordinary_dice": np.mean([row["dice"] for row in rows if row["kind"] == "ordinary"]),
        "scored": len(dice),
        "spearman": spearmanr(estimates, dice)[0],
        "mean_error": np.abs(estimates - dice).mean(),
        **cost(predictor, sorted(data.glob("test/imagesTr/*"))[:3]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.trust", description=__doc__)
    parser.add_argument("datasets", nargs="*", default=list(PATIENTS))
    parser.add_argument("--cases", type=int, help="degrade only so many of the test cases")
    arguments = parser.parse_args()
    print(json.dumps({name: run(name, arguments.cases) for name in arguments.datasets}, indent=4))
