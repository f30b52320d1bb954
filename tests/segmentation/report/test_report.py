"""`report.html`, and comparing runs."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from ignite.engine import Events
from nibabel import orientations
from PIL import Image

import harness
from harness import records, train
from rankwise.core.handlers.records import write_records
from rankwise.errors import UserError
from rankwise.files import write_json
from rankwise.segmentation.data.images import Volume
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.report import charts, intervals, slices
from rankwise_tools.results.report import report

NAMES = ["<script>alert(1)<", "=1+1", "$a_$ & \"b'", "long_" * 24]
CLASS = "<b>$organ_$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.rows, self.images = set(), [], [], {}
        self.feed(path.read_text("utf-8"))
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes and attributes.get("src", "data:").startswith("data:")
        if tag == "tr":
            self.rows.append([])
        if tag == "img":
            self.images[attributes["alt"]] = base64.b64decode(attributes["src"].partition(",")[2])

    def handle_data(self, data):
        self.texts.append(data)
        if self.lasttag in ("td", "th") and data.strip():
            self.rows[-1].append(data)


@pytest.fixture(scope="module")
def awkward_run(dataset, tmp_path_factory):
    """Two ranks that validate on cases with awkward names, stopped once."""
    root = tmp_path_factory.mktemp("awkward")
    entries = []
    for index, name in enumerate([*NAMES, "a", "b"]):
        entries.append({"fold": int(name not in NAMES)})
        for key, folder in (("image", "imagesTr"), ("label", "labelsTr")):
            (root / "data" / folder).mkdir(parents=True, exist_ok=True)
            entries[-1][key] = f"{folder}/{name}.nii.gz"
            shutil.copy(dataset / folder / f"case_{index:03d}.nii.gz", root / "data" / entries[-1][key])
    write_json(root / "data/dataset.json", {"labels": {"0": "none", "1": CLASS, "2": "_lesion"}, "training": entries})
    overlay = harness.mishap("SIGTERM", 3, root)
    assert train(root / "data", root / "run", overlay=overlay).wait().codes == [75]
    assert "stopped (SIGTERM)" in Page(root / "run/report.html").text
    assert "incomplete" not in train(root / "data", root / "run", overlay=overlay, ranks=2).succeed().output
    return root / "run"


def test_the_report_has_everything_and_names_stay_text(awkward_run):
    page, last = Page(awkward_run / "report.html"), records(awkward_run, "validation")[-1]
    assert "script" not in page.tags and "<b>$organ" not in (awkward_run / "report.html").read_text()
    assert {"Loss", "Validation Dice", "Learning rate", "Since the last start"} <= {*page.images}
    assert "finished" in page.text and {CLASS, "_lesion"} <= {*page.texts}
    assert json.loads((awkward_run / "diagnosis.json").read_text())["summary"] in page.texts
    assert ["all 4 cases", *(f"{dice:.4f}" for dice in (last["mean_dice"], *last["dice"].values()))] in page.rows
    assert [row[1:3] for row in page.rows if re.match(r"\d{4}-", row[0])] == [["0", "1"], ["3", "2"]]
    assert ["global_batch_size", "4"] in page.rows and ["orientation", "RAS"] in page.rows
    cases = [row for row in page.rows if row[0] in NAMES]
    assert len(cases) == 4 and [row[1] for row in cases] == sorted(row[1] for row in cases)
    for place, row in (("Worst", cases[0]), ("Median", cases[2]), ("Best", cases[3])):
        assert f"{place}: {row[0]}" in page.texts
        assert {f"label of {row[0]}", f"prediction of {row[0]}"} <= {*page.images}


def test_the_command_writes_the_same_report_again(awkward_run, tmp_path):
    shutil.copytree(awkward_run, tmp_path / "run")
    (tmp_path / "run/report.html").unlink()
    harness.command("report", tmp_path / "run").succeed()
    again, first = Page(tmp_path / "run/report.html"), Page(awkward_run / "report.html")
    assert (again.rows, again.images) == (first.rows, first.images)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.slow
def test_a_browser_shows_every_picture_and_scrolls_only_downwards(awkward_run, tmp_path):
    """Chromium's window cannot be as narrow as a phone, so the report lies in frames."""
    source = html.escape((awkward_run / "report.html").read_text("utf-8"))
    frames = "".join(f'<iframe width="{width}" srcdoc="{source}"></iframe>' for width in (360, 1366))
    measure = """onload = () => document.body.innerText = JSON.stringify([...document.querySelectorAll('iframe')].map(
        ({contentDocument: page}) => [page.documentElement.scrollWidth - page.documentElement.clientWidth,
        [...page.images].filter(image => image.naturalWidth && image.width > 100).length]))"""
    (tmp_path / "frames.html").write_text(f'<meta charset="utf-8">{frames}<script>{measure}</script>', "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*command, (tmp_path / "frames.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert "<body>[[0,18],[0,18]]</body>" in shown.stdout  # six plots, and four pictures of each of three cases


class Watch:
    """Keeps the report as it was at step 4."""

    def attach(self, trainer):
        folder = trainer.job.output_dir
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=4), lambda: shutil.copy(folder / "report.html", folder / "early.html")
        )


def test_the_report_is_refreshed_during_training(dataset, tmp_path):
    early = {"_target_": "rankwise.Reporter", "validator": "@validate#evaluator", "first_seconds": 0}
    early["output_dir"] = "@output_dir"
    train(dataset, tmp_path, overlay={"+train#handlers": [early, {"_target_": "test_report.Watch"}]}).succeed()
    page = Page(tmp_path / "early.html")
    assert "running" in page.text and "Loss" in page.images


class BreakSlices:
    def attach(self, trainer):
        if os.environ["RANK"] == "1":
            slices.draw = None


def test_a_report_that_cannot_be_made_stops_no_rank(dataset, reference_run, tmp_path):
    (tmp_path / "report.html").mkdir()
    job = train(dataset, tmp_path, ranks=2, overlay={"+train#handlers": [{"_target_": "test_report.BreakSlices"}]})
    assert job.succeed().output.count("The report is incomplete") == 1
    assert harness.losses(tmp_path) == pytest.approx(harness.losses(reference_run), abs=1e-4)


def made_up_run(folder, ranks, batch, speed, validation=None):
    """Its first steps are slow, as are those of an earlier start."""
    (folder / "models").mkdir(parents=True)
    steps = [{"kind": "train", "step": n, "epoch": 1, "loss": 1 / n, "lr": 0.1} for n in range(1, 21)]
    steps = [{**step, "samples_per_second": speed if step["step"] > 8 else 0.1} for step in steps]
    write_records(folder, [*steps, *([{"kind": "validation", "step": 20, **validation}] if validation else [])])
    starts = [{"step": 0, "ranks": 64, "device": "cpu"}, {"step": 5, "ranks": ranks, "device": "cpu"}]
    write_json(folder / "run.json", {"options": {"global_batch_size": batch, "seed": 0}, "starts": starts})
    write_json(folder / "models/plan.json", {"global_batch_size": batch, "labels": None})
    return str(folder)


def test_a_longer_step_on_more_ranks_is_shown_as_the_speed_up_that_it_is(tmp_path, capsys):
    runs = made_up_run(tmp_path / "<i>four", 4, 8, 32.0), made_up_run(tmp_path / "one", 1, 2, 10.0)
    report(*runs, output=str(tmp_path / "both.html"))
    page = Page(tmp_path / "both.html")
    assert page.rows[1][:7] == ["<i>four", "4", "8", "0.25", "32", "3.20", "80%"]
    assert page.rows[2][:7] == ["one", "1", "2", "0.2", "10", "1.00", "100%"]
    assert page.rows[4:] == [["global_batch_size", "8", "2"]]
    assert "3.20" in capsys.readouterr().out


def test_a_run_without_labels_shows_its_validation_loss(tmp_path):
    report(made_up_run(tmp_path / "run", 1, 2, 10.0, {"loss": 0.375, "cases": 2}))
    page = Page(tmp_path / "run/report.html")
    assert "0.3750" in page.texts and "Dice" not in page.text
    assert list(page.images) == ["Loss", "Learning rate"]


def test_intervals_resample_patients_and_volumes_leave_out_what_was_not_drawn(tmp_path):
    rows = [
        {"case": f"patient{at // 2:03d}_frame{at % 2}", "class": "organ", "dice": 0.5 + at // 2 / 20}
        | {"volume_ml": 10.0 + 2 * (at % 2), "reference_volume_ml": 10.0}
        for at in range(12)
    ]
    undrawn = [{**dict.fromkeys(rows[0]), "case": row["case"], "class": "gland"} for row in rows]
    folder = made_up_run(tmp_path / "run", 1, 2, 10.0)
    write_json(tmp_path / "run/validation.json", {"epoch": 1, "rows": [*rows, *undrawn]})
    report(folder)
    page = Page(tmp_path / "run/report.html")
    by_patient = intervals.estimate(0.5 + np.arange(6)[:, None] / 20, list("abcdef"))
    assert ["organ", "12", by_patient.text()] in page.rows and ["gland", "0", "n/a"] in page.rows
    assert ["organ", "12", "10.00", "+1.00", "-1.05 to +3.05"] in page.rows
    assert "12 cases are of 6 patients" in page.text and {"Volume agreement", "Bland-Altman"} <= {*page.images}


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        report(str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_long_curves_are_thinned_to_their_means():
    thinned = charts.thinned(range(250_000))
    assert len(thinned) == 400 and (thinned[0], thinned[-1]) == (312, 250_000 - 313)


@pytest.mark.parametrize(("stored", "planned"), [("RAS", "RAS"), ("LPS", "RAS"), ("SLA", "LPS"), ("PIR", "ASL")])
@pytest.mark.parametrize(
    ("spacing", "view", "size"),
    [((1, 1.5, 4), ("axial", "A", "R"), (192, 288)), ((4, 1, 1.5), ("sagittal", "S", "A"), (192, 288))],
)
def test_slices_hang_the_same_way_however_the_file_is_stored(stored, planned, spacing, view, size):
    """A bright, labelled corner lies right, anterior and superior, and the prediction in the opposite corner."""
    truth, prediction = np.zeros((2, 1, 20, 20, 20), np.uint8)
    truth[:, 14:, 14:, 14:] = 1
    prediction[:, :6, :6, 14:] = prediction[:, 14:, :6, :6] = 7
    affine = np.diag([*spacing, 1.0])
    files = [Volume(array, affine).oriented(stored) for array in (truth, prediction)]
    resampled = np.kron(Volume(truth, affine).oriented(planned).array, np.ones((1, 2, 2, 2)))
    assert "".join(orientations.aff2axcodes(files[0].affine)) == stored
    geometry = {"affine": files[0].affine.tolist(), "orientation": planned, "box": [[0, 20]] * 3}
    case = {"image": resampled, "truth": files[0].array[0], "pred": files[1].array[0], "geometry": geometry}
    drawn = slices.draw(slices.Views(case, Labels([0, 3, 7], {"a": [3], "b": [7]})).most_labelled())
    label, predicted = (Image.open(io.BytesIO(base64.b64decode(drawn[side]))) for side in ("label", "prediction"))
    assert (drawn["plane"], drawn["top"], drawn["left"]) == view
    assert label.size == predicted.size == size
    top_left, bottom_right = (5, 5), (size[0] - 5, size[1] - 5)
    assert (label.getpixel(top_left), label.getpixel(bottom_right)) == ((140, 191, 220), (0, 0, 0))  # blue on white
    assert (predicted.getpixel(top_left), predicted.getpixel(bottom_right)) == ((255, 255, 255), (103, 71, 0))


def test_a_skipped_step_has_no_loss_and_leaves_the_curve_whole(reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    steps = [{**step, "loss": None} if step["step"] in (1, 10) else step for step in records(run)]
    write_records(run, [*steps, *records(run, "validation")])
    report(str(run))
    report(str(run), str(reference_run), output=tmp_path / "both.html")
    ours = Page(run / "report.html")
    assert ours.rows == Page(reference_run / "report.html").rows
    assert "Loss" in ours.images and "Loss" in Page(tmp_path / "both.html").images
    assert charts.thinned([None, 3.0] * charts.MOST_POINTS).tolist() == [3.0] * charts.MOST_POINTS
    np.testing.assert_array_equal(charts.thinned([1.0, None, 2.0]), [1.0, np.nan, 2.0])
