"""The manual's commands give the right results, and its links lead somewhere.

Blocks fenced as `sh` need things that a test lacks, or repeat what another page runs.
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

import options_page
from harness import ROOT, losses, records, start, status

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bundles/*/docs/README.md"))]
SHORT = " --epochs 1 --steps_per_epoch 2"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def script(page):
    """The page's `bash` blocks, with a quick run for a budget, and every quick run cut to two steps."""
    text = re.sub(r"--minutes \d+", "--quick", "\n".join(blocks(page, "bash")).replace("\\\n", " "))
    lines = [re.sub(r"\s+#.*", "", line) for line in text.splitlines()]
    trains = re.compile(r"^(?!.*--epochs)(?=.*quick).*(monai.bundle run|rankwise (train|launch|folds))")
    return "\n".join(
        re.sub(r"( \|\|.*)?$", SHORT + r"\1", line, count=1) if trains.match(line) else line for line in lines
    )


def name(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def leads_somewhere(folder, target):
    path, _, anchor = target.partition("#")
    if not anchor or not (folder / path).is_file():
        return (folder / path).exists()
    headings = re.findall(r"^#+ (.*)", prose(folder / path), re.M)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    targets = [page.name * t.startswith("#") + t for t in re.findall(r"\]\((?!https?:)([^)]+)", prose(page))]
    assert [target for target in targets if not leads_somewhere(page.parent, target)] == []


def test_a_dead_page_or_anchor_is_noticed():
    found = [leads_somewhere(ROOT, target) for target in ("README.md#manual", "README.md#absent", "absent.md#manual")]
    assert found == [True, False, False]


def test_the_pages_that_code_names_exist():
    files = [path for folder in ("bundles", "tools", "examples", "tests") for path in (ROOT / folder).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".json", ".sh", ".sbatch")]
    named = {
        (name(path), target)
        for path in (*sources, ROOT / "Makefile", ROOT / ".ci/run", ROOT / "pyproject.toml")
        for target in re.findall(r"docs/(?!README)[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }
    assert named and [pair for pair in named if not leads_somewhere(ROOT, pair[1])] == []


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\| \[.*?\]\((docs/\w+\.md)\)", prose(ROOT / "README.md"))} == {
        *map(name, ROOT.glob("docs/*.md"))
    }


def test_the_options_page_is_what_the_schema_gives():
    assert options_page.PAGE.read_text("utf-8") == options_page.text(), "run `python tools/options_page.py`"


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


def check_own_parts(_):
    assert (plan_of("SEGRESNET")["network"]["_target_"], plan_of("SEGRESNET")["patch_size"]) == ("SegResNet", [32] * 3)


def check_scoring(_):
    scored, evaluated = dice_column("scores.csv"), dice_column("EVAL/cases.csv")
    assert len(scored) == 4 and scored == pytest.approx(evaluated)


def check_training(output):
    assert plan_of("runs/planned")["patch_size"] == json.loads(Path("my_plan.json").read_text())["patch_size"]
    tuned = plan_of("runs/tuned")["network"]
    assert tuned == {**plan_of("runs/encoder")["network"], "out_channels": 3} and "masked autoencoder" in output


def run_python(page, block):
    names = {}
    exec(blocks(ROOT / page, "python")[block].replace("minutes=20", "quick=True, epochs=1, steps_per_epoch=2"), names)
    return names


def check_sharing(_):
    assert (
        zipfile.ZipFile("RUN/my_model.zip").read("my_model/models/model.pt") == Path("RUN/models/model.pt").read_bytes()
    )
    (exported,) = Path("RUN").rglob("model.ts")
    weights = {key.removeprefix("network."): value for key, value in torch.jit.load(exported).state_dict().items()}
    torch.testing.assert_close(weights, torch.load("RUN/models/model.pt", weights_only=True))
    mask = run_python("docs/python.md", 1)["mask"].get_fdata()
    assert (run_python("docs/sharing.md", 0)["labels"] == mask).mean() > 0.99  # the export is in fp32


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
    before, after = (json.loads(Path(run, "split.json").read_text())[0] for run in ("CV_plain/fold_0", "ROUND_2"))
    assert after["val"] == before["val"] and {*after["train"]} == {*before["train"], "accepted_00001"}
    assert Path("CONTOURS/review.html").is_file()


def check_pretraining(_):
    key = "swinViT.patch_embed.proj.weight"
    first = torch.load("runs/tuned/checkpoints/step_000000000.pt", weights_only=True)["network"]
    assert torch.equal(first[key], torch.load("runs/encoder/models/model.pt", weights_only=True)[key])


# By page: `quick` lists the folders that hold the plain quick run, however it was started. `scores` and `masks` name a
# folder and the run whose model made it. `before` gets the working folder, and `check` what the commands printed.
RESULTS = {
    "README.md": {"quick": ["runs/first"], "scores": {"scores": "runs/first"}, "masks": {"masks": "runs/first"}},
    "docs/files.md": {"check": check_cache},
    "docs/machines.md": {"quick": ["runs/torchrun"]},
    "docs/own_bundle.md": {"check": check_own_parts},
    "docs/predicting.md": {"masks": {"PRED": "RUN"}},
    "docs/scoring.md": {"scores": {"EVAL": "RUN"}, "check": check_scoring},
    "docs/training.md": {"quick": ["runs/long"], "check": check_training},
    "docs/sharing.md": {"check": check_sharing},
    "docs/study.md": {"before": write_export, "check": check_study},
    "bundles/dynunet_ddp/docs/README.md": {
        "quick": ["runs/first"],
        "scores": {"runs/scores": "runs/first"},
        "masks": {"runs/masks": "runs/first"},
    },
    "bundles/swin_unetr_pretrain/docs/README.md": {"check": check_pretraining},
}


@pytest.fixture
def workplace(dataset, reference_run, tmp_path, monkeypatch):
    (tmp_path / "bundles").symlink_to(ROOT / "bundles")
    for source, folder in ((dataset, "DATA"), (dataset / "imagesTr", "IMAGES"), (reference_run, "RUN")):
        shutil.copytree(source, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("RANKWISE_CACHE", str(tmp_path / "cache"))


@pytest.mark.slow
def test_the_commands_as_functions(workplace):
    found = run_python("docs/python.md", 0)
    assert found["run"].steps == 2 and found["scores"].dice == pytest.approx(found["run"].dice, abs=5e-3)
    assert dice_of_masks(found["predictions"].output_dir, "runs/python") == pytest.approx(found["run"].dice, abs=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=name)
def test_commands(page, workplace, quick_losses, tmp_path):
    expected, tolerance = RESULTS.get(name(page), {}), 5e-3  # the commands leave precision to the machine
    if "before" in expected:
        expected["before"](tmp_path)
    done = subprocess.run(["bash", "-ex", "-c", script(page)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert {status(path.parent)["state"] for path in tmp_path.rglob("status.json")} == {"finished"}
    for run in expected.get("quick", ()):
        assert losses(run)[:2] == pytest.approx(quick_losses, abs=tolerance), run
    for folder, run in expected.get("scores", {}).items():
        assert best_dice(folder) == pytest.approx(best_dice(run), abs=tolerance)
    for folder, run in expected.get("masks", {}).items():
        assert dice_of_masks(folder, run) == pytest.approx(best_dice(run), abs=tolerance)
    if "check" in expected:
        expected["check"](done.stdout)
