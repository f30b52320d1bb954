"""nnU-Net's datasets of TIFF stacks and of PNG pictures."""

import json

import numpy as np
import pytest
from PIL import Image

from rankwise import UserError
from rankwise.segmentation.data.images import read_volume
from rankwise.segmentation.data.layouts import discover

tifffile = pytest.importorskip("tifffile")


def dataset(root, ending, image, label, save):
    for name, array in (("imagesTr/a_0000", image), ("labelsTr/a", label)):
        (root / name).parent.mkdir()
        save(root / f"{name}{ending}", array)
    (root / "dataset.json").write_text(json.dumps({"file_ending": ending}))
    (case,) = discover(str(root), None, True).cases
    return case


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("shape", [(5, 6, 7), (3, 6, 7), (5, 6, 3)])
def test_a_stack_has_its_slices_first_and_so_has_its_spacing(shape, tmp_path):
    array = np.arange(np.prod(shape), dtype=np.int16).reshape(shape) - 9
    case = dataset(tmp_path, ".tif", array, (array > 0).astype(np.uint8), tifffile.imwrite)
    with pytest.raises(UserError, match=r"TIFF stack, whose spacing must be in <case>\.json"):
        read_volume(case.image[0])
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder / "a.json").write_text('{"spacing": [3, 1.5, 1]}')
    image, label = read_volume(case.image[0]), read_volume(case.label)
    assert image.spacing == label.spacing == [1, 1.5, 3]
    np.testing.assert_array_equal(image.array[0].T, array)
    np.testing.assert_array_equal(label.array[0].T, array > 0)


def test_a_picture_is_one_slice_with_its_colours_as_channels(tmp_path):
    array = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    case = dataset(tmp_path, ".png", array, array[..., 0] > 20, lambda path, one: Image.fromarray(one).save(path))
    np.testing.assert_array_equal(read_volume(case.image[0]).array[..., 0].T, array)
    np.testing.assert_array_equal(read_volume(case.label).array[0, ..., 0].T, array[..., 0] > 20)


def test_previews_are_no_cases(tmp_path):
    for name in ("p1/a.nii", "p1/a_0000.png", "figures/overview.png", "figures/slice_0012.tif"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [case.name for case in discover(str(tmp_path), None, False, for_inference=True).cases] == ["a"]
