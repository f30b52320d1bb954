"""`rankwise preview`."""

import io

import numpy as np
import pytest
from PIL import Image

import harness
from rankwise.errors import UserError
from rankwise_tools.data import phantoms
from rankwise_tools.data.preview import preview
from segmentation.report.test_report import Page


@pytest.fixture(scope="module")
def sided(tmp_path_factory):
    """Cases stored in two orders, whose organ lies on the patient's left."""
    root = tmp_path_factory.mktemp("sided")
    label = np.zeros((16, 16, 16), np.uint8)
    label[1:5, 5:11, 5:11] = 1
    for index in range(6):
        sign, noise = 1 - 2 * (index % 2), np.random.default_rng(index).normal(100, 5, label.shape)
        for folder, array in (("images", (noise + 80 * label).astype(np.float32)), ("labels", label)):
            phantoms.save(root / folder / f"<i>{index}.nii.gz", array[::sign], np.diag([sign, 1.0, 1.0, 1.0]))
    return root


def side_of_label(picture):
    pixels = np.asarray(Image.open(io.BytesIO(picture))).astype(int)
    return "right" if np.nonzero(pixels[..., 2] != pixels[..., 0])[1].mean() > pixels.shape[1] / 2 else "left"


def test_a_left_organ_is_on_the_left_until_it_is_mirrored(sided, tmp_path):
    words = ["--dataset_dir", sided, "--output_dir", tmp_path, "--patch_size", "16,16,16", "--patches", 9]
    harness.command("preview", "dynunet_ddp", *words).succeed()
    page = Page(tmp_path / "preview.html")
    before, after = (
        {side_of_label(page.images[f"axial, {when}, step {step}"]) for step in (1, 2, 4, 5, 7, 8)}
        for when in ("before", "after")
    )
    assert (before, after) == ({"right"}, {"left", "right"})  # of the picture, as a radiologist hangs it
    assert "<i>" in page.text and not list(tmp_path.rglob("*.json"))


def test_a_file_of_the_users_is_not_replaced(sided, tmp_path):
    (mine := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.html"):
        preview("dynunet_ddp", str(sided), output=str(mine))
    assert mine.read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["swin_unetr_brats", "swin_unetr_btcv", "swin_unetr_pretrain"])
def test_every_bundle(bundle, dataset, tmp_path):
    data = phantoms.write_brats(tmp_path / "data", 5, shape=(48, 48, 40)) if "brats" in bundle else dataset
    words = ["--dataset_dir", data, "--quick", "--output_dir", tmp_path, "--patches", 2]
    harness.command("preview", bundle, *words).succeed()
    images = Page(tmp_path / "preview.html").images
    assert all(f"coronal, {when}, step 2" in " ".join(images).replace(", no label", "") for when in ("before", "after"))
