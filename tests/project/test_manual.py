"""The manual's commands give the right results, and its links lead somewhere.

Blocks fenced as `sh` need things that a test lacks.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel as nib
import pytest
import torch

from harness import ROOT, losses, records, start, status

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bundles/*/docs/README.md"))]
SHORT = " --epochs 1 --steps_per_epoch 2"


def script(page):
    """The page's `bash` blocks, with every quick run cut to two steps, and `scale` to one device."""
    text = "\n".join(re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)).replace("\\\n", " ")
    text = re.sub(r"^rankwise scale (?!.*--nproc).*", r"\g<0> --nproc 1", text, flags=re.M)
    lines = [re.sub(r"\s+#.*", "", line) for line in text.splitlines()]
    trains = re.compile(r"^(?!.*--epochs)(?=.*quick).*(monai.bundle run|rankwise (launch|folds))")
    return "\n".join(
        re.sub(r"( \|\|.*)?$", SHORT + r"\1", line, count=1) if trains.match(line) else line for line in lines
    )


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.fixture(scope="module")
def quick_losses(dataset, tmp_path_factory):
    job = start("train", dataset, tmp_path_factory.mktemp("quick"), quick=True, epochs=1, steps_per_epoch=2)
    return losses(job.succeed().folder)


def best_dice(run):
    return max(records(run, "validation"), key=lambda record: record["mean_dice"])["dice"]


def dice_of_masks(folder, run):
    """Over the cases that `run` validated on."""
    cases, dice = json.loads(Path(run, "split.json").read_text())[0]["val"], {}
    for value, kind in enumerate(("organ", "lesion"), start=1):
        pairs = [
            [nib.load(f"{side}/{c}.nii.gz").get_fdata() == value for side in (folder, "DATA/labelsTr")] for c in cases
        ]
        dice[kind] = sum(2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs) / len(cases)
    return dice


def plan_of(run):
    return json.loads(Path(run, "models/plan.json").read_text())


def dice_column(path):
    with open(path) as file:
        return {(row["case"], row["class"]): float(row["dice"]) for row in csv.DictReader(file)}


def check_cache(output):
    assert {*re.findall(r"case_\d+", output)} == {f"case_{index:03d}" for index in range(10)}


def check_data(_):
    assert json.loads(Path("plan.json").read_text())["data"]["fold"] == 2
    assert (plan_of("SEGRESNET")["network"]["_target_"], plan_of("SEGRESNET")["patch_size"]) == ("SegResNet", [32] * 3)


def check_folds(_):
    scored, collected = dice_column("fold_0.csv"), dice_column("CV/cases.csv")
    assert (len(scored), len(collected)) == (4, 20) and scored.items() <= collected.items()


def check_planning(_):
    assert plan_of("runs/planned")["patch_size"] == json.loads(Path("my_plan.json").read_text())["patch_size"]


def check_predicting(_):
    mask, probabilities = (nib.load(f"VIEW/{folder}case_000.nii.gz").get_fdata() for folder in ("", "probabilities/"))
    assert (probabilities.argmax(-1) == mask).all() and Path("VIEW/case_000.seg.nrrd").is_file()


def check_sharing(_):
    assert (
        zipfile.ZipFile("RUN/my_model.zip").read("my_model/models/model.pt") == Path("RUN/models/model.pt").read_bytes()
    )
    (exported,) = Path("RUN").rglob("model.ts")
    weights = {key.removeprefix("network."): value for key, value in torch.jit.load(exported).state_dict().items()}
    torch.testing.assert_close(weights, torch.load("RUN/models/model.pt", weights_only=True))


def write_export(folder):
    """Ten patients' DICOM files, and the CT of another."""
    phantoms = pytest.importorskip("dicom_phantoms")
    for number in range(11):
        phantoms.write_patient(folder / "EXPORT" / str(number), number, (16, 28, 16))
    shutil.copytree(folder / "EXPORT/10/CT", folder / "NEW/patient")
    shutil.rmtree(folder / "EXPORT/10")


def check_study(_):
    import pydicom

    with open("TABLE/comparison.csv", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if (row["score"], row["class"]) == ("dice", "Organ")]
    assert [row["method"] for row in rows] == ["plain", "residual"]
    for row in rows:
        dice = [value for (_, kind), value in dice_column(f"CV_{row['method']}/cases.csv").items() if kind == "Organ"]
        assert len(dice) == 4 and float(row["mean"]) == pytest.approx(sum(dice) / 4, abs=1e-4)
    contours, source = (pydicom.dcmread(next(Path(name).rglob("*.dcm"))) for name in ("CONTOURS", "NEW"))
    assert (contours.Modality, contours.StudyInstanceUID) == ("RTSTRUCT", source.StudyInstanceUID)


def check_autoencoder(output):
    tuned = plan_of("runs/tuned")["network"]
    assert tuned == {**plan_of("runs/encoder")["network"], "out_channels": 3} and "masked autoencoder" in output


def check_pretraining(_):
    key = "swinViT.patch_embed.proj.weight"
    first = torch.load("runs/tuned/checkpoints/step_000000000.pt", weights_only=True)["network"]
    assert torch.equal(first[key], torch.load("runs/encoder/models/model.pt", weights_only=True)[key])


# By page: `quick` lists the folders that hold the plain quick run, however it was started. `scores` and `masks` name a
# folder and the run whose model made it. `before` gets the working folder, and `check` what the commands printed.
RESULTS = {
    "README.md": {"quick": ["runs/first"], "masks": {"runs/masks": "runs/first"}},
    "docs/architecture.md": {"quick": ["runs/mine"]},
    "docs/cache.md": {"check": check_cache},
    "docs/clusters.md": {"quick": ["runs/launch", "runs/torchrun"]},
    "docs/data.md": {"quick": ["MY_RUN"], "check": check_data},
    "docs/diagnosis.md": {"quick": ["PROFILED"]},
    "docs/folds.md": {"quick": ["CV/fold_0"], "check": check_folds},
    "docs/networks.md": {"check": check_autoencoder},
    "docs/planning.md": {"check": check_planning},
    "docs/predicting.md": {"scores": {"EVAL": "RUN"}, "masks": {"PRED": "RUN"}, "check": check_predicting},
    "docs/resume.md": {"quick": ["runs/long"]},
    "docs/sharing.md": {"check": check_sharing},
    "docs/study.md": {"before": write_export, "check": check_study},
    "bundles/dynunet_ddp/docs/README.md": {
        "quick": ["runs/first"],
        "scores": {"runs/scores": "runs/first"},
        "masks": {"runs/masks": "runs/first"},
    },
    "bundles/swin_unetr_pretrain/docs/README.md": {"check": check_pretraining},
}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=name)
def test_commands(page, dataset, reference_run, quick_losses, tmp_path, monkeypatch):
    for folder in ("bundles", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    shutil.copytree(dataset, tmp_path / "DATA")
    shutil.copytree(reference_run, tmp_path / "RUN")
    expected, tolerance = RESULTS.get(name(page), {}), 5e-3  # the commands leave precision to the machine
    if "before" in expected:
        expected["before"](tmp_path)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment["RANKWISE_CACHE"] = str(tmp_path / "cache")
    done = subprocess.run(
        ["bash", "-ex", "-c", script(page)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    monkeypatch.chdir(tmp_path)
    assert {status(path.parent)["state"] for path in tmp_path.rglob("status.json")} == {"finished"}
    for run in expected.get("quick", ()):
        assert losses(run)[:2] == pytest.approx(quick_losses, abs=tolerance), run
    for folder, run in expected.get("scores", {}).items():
        assert best_dice(folder) == pytest.approx(best_dice(run), abs=tolerance)
    for folder, run in expected.get("masks", {}).items():
        assert dice_of_masks(folder, run) == pytest.approx(best_dice(run), abs=tolerance)
    if "check" in expected:
        expected["check"](done.stdout)
