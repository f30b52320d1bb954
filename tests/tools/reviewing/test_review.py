"""The page of predicted cases."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import forms
from drafting import edited, predict
from rankwise import UserError
from rankwise.segmentation.report.volumes import REVIEW_RECORDS
from rankwise_tools.data.phantoms import organ, save
from rankwise_tools.reviewing import review_page
from rankwise_tools.reviewing.review import review

ODD = "<img src=x onerror=alert(1)> 'é\" & $x"


def record_of(name, dice, flags=(), voxel=(4, 5, 6), **more):
    rows = [{"class": "<b>a", "volume_ml": 1.0, "estimated_dice": None}]
    files = {"images": [f"/scans/{name}.nii.gz"], "files": [f"{name}.nii.gz"], "doubtful_voxel": list(voxel)}
    return {"case": name, "estimated_dice": dice, "calibrated": True, "flags": list(flags), "rows": rows} | files | more


def pictures(text):
    found = re.findall(r'base64,([^"]+)', text)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(one))), int) for one in found]


@pytest.fixture
def folder(tmp_path):
    """One anatomy in two axis orders, with a lesion at its right, front and top. And a scan that is gone."""
    folder, image, mask = tmp_path / "pred", organ(0, (12, 16, 20))[0], np.zeros((12, 16, 20), np.uint8)
    mask[8:11, 11:15, 14:19] = 2
    orders = {ODD: "RAS", "turned": "PIL", "gone": "RAS"}
    for name, order in orders.items():
        save(tmp_path / f"scans/{name}.nii.gz", *forms.turned(image, np.eye(4), order))
    masks = predict(tmp_path / "scans", folder)
    for name in (ODD, "turned"):
        save(folder / f"{name}.nii.gz", mask, np.eye(4))
    save(folder / "gone.nii.gz", edited(masks["gone"][0]), np.eye(4))
    (tmp_path / "scans/gone.nii.gz").unlink()
    records = [record_of(ODD, 0.2, ["</script>"], (9, 12, 16)), record_of("turned", 0.7, voxel=(3, 3, 2))]
    (folder / REVIEW_RECORDS).write_text(json.dumps([*records, record_of("gone", 0.9, calibrated=False)]))
    return folder


def test_slices_are_the_doubtful_ones_as_a_radiologist_hangs_them(folder, capsys):
    text = (path := review(folder)).read_text()
    assert path == folder / "review.html" and not path.stat().st_mode & 0o077
    assert ODD not in text and html.escape(ODD) in text and text.count("</script>") == 1 and "<b>a" not in text
    assert "uncalibrated" in text and text.count("data-corrected=") == 2
    assert "gone.nii.gz is gone" in text and "1 case has no pictures" in capsys.readouterr().out
    shown = pictures(text)
    np.testing.assert_equal(shown[:3], shown[3:])
    assert [picture.shape[:2] for picture in shown[:3]] == [(256, 192), (256, 154), (256, 205)]
    for picture in shown[:3]:  # the lesion's orange is at the top left in each plane
        rows, columns = np.nonzero(picture[..., 0] - picture[..., 2] > 100)
        assert rows.max() < picture.shape[0] / 2 and columns.max() < picture.shape[1] / 2


def test_refusals(folder, tmp_path):
    with pytest.raises(UserError, match="no estimates"):
        review(tmp_path)
    (folder / "review.html").write_text("my notes")
    with pytest.raises(UserError, match="no page of ours"):
        review(folder)


DRIVE = """onload = async () => {
  const page = frames[0].document, get = id => page.getElementById(id), seen = [], start = performance.now();
  const shown = () => [...page.querySelectorAll('article:not([hidden]) h2')].map(title => title.textContent);
  function set(id, value, event = 'change') {
    get(id).value = value;
    get(id).dispatchEvent(new Event(event));
    seen.push([shown().length, shown()[0], page.documentElement.scrollWidth <= page.documentElement.clientWidth]);
  }
  set('order', 'high'); set('show', 'flagged'); set('order', 'name'); set('search', 'CASE_12', 'input');
  set('search', 'blank', 'input'); set('order', 'worst');
  page.querySelector('article input').click();
  const loaded = [...page.images].filter(image => image.naturalWidth).length;
  document.body.textContent = JSON.stringify([seen, get('ticked').textContent, loaded, performance.now() - start]);
}"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.slow
def test_a_browser_sorts_and_filters_500_cases(folder, tmp_path):
    found = re.findall(r'base64,([^"]+)', review(folder).read_text())[:3]
    drawn = {"pictures": found, "captions": ["slice"] * 3, "legend": [("a", "#0072b2")]}
    records = [record_of(f"case_{500 - at}", at / 500, ["too small"] * (at % 2)) for at in range(1, 500)]
    review_page.write(folder / "review.html", [record_of(ODD, 0, ["a blank"]), *records], [drawn] * 500)
    source = html.escape((folder / "review.html").read_text())
    driver = f'<meta charset="utf-8"><iframe width="360" srcdoc="{source}"></iframe><script>{DRIVE}</script>'
    (tmp_path / "driver.html").write_text(driver)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*command, (tmp_path / "driver.html").as_uri()], capture_output=True, text=True, timeout=240)
    seen, ticked, loaded, milliseconds = json.loads(html.unescape(re.search("<body>(.*)</body>", shown.stdout)[1]))
    states = [(500, "case_1"), (251, "case_1"), (251, ODD), (5, "case_121"), (1, ODD), (1, ODD)]
    assert seen == [[*state, True] for state in states] and loaded == 1500
    assert subprocess.check_output(["sh", "-c", f"printf %s{ticked}"], text=True) == f"--cases={ODD}"
    print(f"Six changes took {milliseconds:.0f} ms.")
    assert milliseconds < 20_000  # a guard against work that grows with the square of the cases, on a busy machine
