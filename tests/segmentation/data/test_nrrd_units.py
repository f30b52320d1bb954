"""A NRRD file's lengths are in the units that it states."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from rankwise import Plan, Predictor, UserError, migrations
from rankwise.bundle.settings import differences
from rankwise.segmentation.data import images
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.survey import measure
from rankwise_tools.data import phantoms
from released import runs

pytest.importorskip("SimpleITK")
CUBE = np.pad(np.ones((10, 10, 10), np.uint8), 2)


def write(path, array=CUBE, sides=(500, 500, 500), units='"um" "um" "um"', more="", encoding="utf-8"):
    x, y, z = sides
    header = f"NRRD0004\ntype: {array.dtype.name.replace('float32', 'float')}\ndimension: 3\nendian: little\n"
    header += f"sizes: {' '.join(map(str, array.shape))}\nencoding: raw\nspace: right-anterior-superior\n"
    header += f"space directions: ({x},0,0) (0,{y},0) (0,0,{z})\nspace origin: ({2 * x},0,0)\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        f"{header}{f'space units: {units}' if units else '#'}\n{more}\n".encode(encoding) + array.tobytes("F")
    )
    return str(path)


@pytest.mark.parametrize(
    ("sides", "units", "encoding"),
    [
        ((500, 500, 500), '"um" "microns" "µm"', "utf-8"),
        ((500, 500, 500), '"µm" "µm" "µm"', "latin1"),
        ((0.05, 0.0005, 500_000), '"cm" "m" "nm"', "utf-8"),
        ((0.5, 0.5, 0.5), '"mm" "" "pixel"', "utf-8"),
        ((0.5, 0.5, 0.5), None, "utf-8"),
    ],
)
def test_a_thousand_voxels_of_half_a_millimetre(sides, units, encoding, tmp_path):
    path = write(tmp_path / "a.nrrd", CUBE, sides, units, encoding=encoding)
    record = measure(Case("a", [path], path))
    np.testing.assert_allclose(record.affine, [[0.5, 0, 0, 1], [0, 0.5, 0, 0], [0, 0, 0.5, 0]])
    assert record.volumes_ml({"cube": [1]}) == {"cube": pytest.approx(0.125)}


def test_units_of_spacings_in_a_detached_header(tmp_path):
    (tmp_path / "a.raw").write_bytes(CUBE.tobytes())
    header = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 14 14 14\nencoding: raw\nspacings: 500 500 2\n"
    (tmp_path / "a.nhdr").write_text(header + 'units: "um" "um" "mm"\ndata file: a.raw\n')
    assert images.read_volume(tmp_path / "a.nhdr").spacing == [0.5, 0.5, 2]


def test_an_unknown_unit_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.nrrd has the units .*furlong"):
        images.read_volume(write(tmp_path / "a.nrrd", units='"furlong" "mm" "mm"'))


@pytest.mark.parametrize("side", [500, 0.5])
def test_a_label_without_units(side, tmp_path):
    label = write(tmp_path / "label.nrrd", sides=[side] * 3, units=None)
    assert measure(Case("a", [write(tmp_path / "a.nrrd")], label)).spacing == [0.5] * 3


@pytest.mark.parametrize("units", ['"um" "um" "um"', None])
@pytest.mark.parametrize(("name", "more"), [("liver.nrrd", ""), ("Segmentation.seg.nrrd", "Segment0_Name:=liver\n")])
def test_convert(name, more, units, tmp_path):
    pytest.importorskip("nrrd"), pytest.importorskip("pydicom")
    from converting import convert

    write(tmp_path / "source/p1/ct.nrrd")
    write(tmp_path / "source/p1" / name, units=units, more=more)
    label = convert(tmp_path / "source").succeed().label()
    assert label.header.get_zooms() == (0.5, 0.5, 0.5) and np.array_equal(label.dataobj, CUBE)


def test_a_model_that_was_trained_without_the_units_keeps_its_masks(reference_run, tmp_path):
    run, image = runs.unpack("finished_4877515", tmp_path), phantoms.organ(0, (14, 26, 14))[0].astype(np.float32)
    bare, stated = (write(tmp_path / f"{n}.nrrd", image, (1, 1, 1), u) for n, u in enumerate([None, '"um" "um" "um"']))
    predictor = Predictor.load(run)
    assert np.array_equal(mask := predictor.predict(bare).dataobj, predictor.predict(stated).dataobj) and mask.any()
    assert Plan.load(reference_run / "models/plan.json").usual_raw_spacing is None


@pytest.mark.parametrize(("usual", "side", "changes"), [(500, 0.5, 0), (500, 0.6, 1), (None, 0.5, 1)])
def test_a_run_that_began_without_the_units_goes_on(usual, side, changes):
    before, now = ({"grids": {"a": (np.eye(3, 4) * length).tolist()}} for length in (500, side))
    sides = migrations.comparable(
        {"settings": before, "format_version": 2}, now, SimpleNamespace(usual_raw_spacing=usual)
    )
    assert len([*differences(*json.loads(json.dumps(sides)))]) == changes
