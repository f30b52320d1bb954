"""Classes and channels are matched by name, wherever a model or a plan meets other data."""

import json
import logging
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch

import forms
import harness
from rankwise import Data, NnUNetRules, Plan, Planner, SwinRules, UserError
from rankwise.bundle.options import read_options
from rankwise.segmentation.data import brats
from rankwise.segmentation.data import data as source
from rankwise.segmentation.data.data import Data as PlainData
from rankwise.segmentation.data.data import Expected
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.listing import Case, Listing
from rankwise.segmentation.networks.weights import Weights
from rankwise.segmentation.plan import naming
from rankwise.segmentation.report.table import read_table
from rankwise_tools.data import phantoms
from rankwise_tools.results.score import score

MODEL = Labels([0, 1, 2], {"left kidney": [1], "liver": [2]})


def declared(order=None, **labels):
    return Labels.of_dataset({"labels": {"background": 0, **labels}, "regions_class_order": order or []}, ())


def planner(root, task="train", **options):
    options = read_options(dataset_dir=root, cache_mode="off", **options)
    return Planner(options, Data(options), NnUNetRules(options, "dynunet_ddp"), task)


def swapped(source, root):
    """A copy of a Decathlon dataset in which the values 1 and 2 have changed places."""
    shutil.copytree(source, root)
    for path in root.glob("labelsTr/*"):
        image = nib.load(path)
        phantoms.save(path, np.array([0, 2, 1], np.uint8)[np.asarray(image.dataobj)], image.affine)
    content = json.loads((root / "dataset.json").read_text())
    content["labels"] |= {"1": content["labels"]["2"], "2": content["labels"]["1"]}
    (root / "dataset.json").write_text(json.dumps(content))
    return root


@pytest.mark.parametrize(
    ("theirs", "found", "values", "ignore"),
    [
        (declared(Liver=1, Left_Kidney=2), {1, 2}, [0, 2, 1], None),
        (declared(liver=2), {2}, [0, 1, 2], None),
        (declared(liver=1), {1}, [0, 3, 1], None),
        (declared(liver=1, ignore=2), {1, 2}, [0, 3, 1], 2),
        (declared(left_kidney=7, liver=2, never_drawn=1), {2, 7}, [0, 7, 2], None),
        (Labels.of_dataset({}, [1, 2]), {1, 2}, [0, 1, 2], None),
    ],
)
def test_outputs_take_the_values_of_their_names(theirs, found, values, ignore):
    assert MODEL.matched(theirs, found) == Labels(
        values, {"left kidney": [values[1]], "liver": [values[2]]}, None, ignore
    )


def test_a_model_without_names_goes_by_value():
    model = Labels.of_dataset({}, [1, 2])
    assert model.matched(declared(b=1, a=2), {1, 2}) == model


def test_regions_are_matched_whatever_their_order_and_values():
    model, theirs = declared([1, 2], whole=[1, 2], core=2), declared([5, 3], whole=[3, 5], core=3)
    assert model.matched(theirs, {3, 5}) == theirs
    assert declared([2, 1], core=2, whole=[1, 2]).matched(theirs, {3, 5}).paint == [[1, 5], [0, 3]]


@pytest.mark.parametrize(
    "theirs",
    [declared(spleen=1, liver=2), declared(Liver=1, liver=2), declared([1, 2], left_kidney=[1, 2], liver=2)],
)
def test_classes_that_cannot_be_matched(theirs):
    with pytest.raises(UserError, match="cannot be matched by name"):
        MODEL.matched(theirs, {1, 2})


@pytest.mark.parametrize(
    ("model", "names", "order"),
    [
        (["T2", "ADC map"], ["adc_map", "T2w"], [1, 0]),
        (["T2", "T1"], None, [1, 0]),
        (["T1", "T2"], None, None),
        (["channel_0", "channel_1"], ["T2", "ADC"], None),
        (["MRI"], ["cineMRI"], None),
        (["T2", "ADC"], ["ADC", "DWI"], UserError),
        (["T2", "ADC"], ["MRI", "MRI"], UserError),
        (["CT"], ["MRI"], UserError),
        (["T1"], ["T2"], UserError),
        (["MR"], ["PET"], UserError),
        (["MR"], ["ADC"], None),
        (["PT"], ["SUV"], None),
    ],
)
def test_channels(model, names, order):
    listing = Listing("", [Case("a", ["a_t1.nii", "a_t2.nii"][: len(model)])], {"modality": names})
    if order is UserError:
        with pytest.raises(UserError, match="--modality"):
            brats.match_channels(listing, model)
    else:
        brats.match_channels(listing, model)
        assert listing.cases[0].channels == order


@pytest.mark.parametrize("arrange", [brats.match_channels, brats.order_modalities])
@pytest.mark.parametrize("files", [["a.nii"], [f"a_000{number}.nii" for number in range(4)]])
def test_brats_channels_without_names_are_asked_for(arrange, files):
    arrange(listing := Listing("", [Case("a", files)]), brats.MODALITIES)
    assert not listing.cases and listing.problems[0].is_error and "--modality" in listing.problems[0].message
    arrange(listing := Listing("", [Case("a", files)], {"modality": ["t1", "t1gd", "t2", "flair"]}), brats.MODALITIES)
    (case,) = listing.cases
    assert (case.channels or [*map(files.index, case.image)]) == [3, 1, 0, 2]


def test_files_are_matched_by_the_ends_of_their_names():
    brats.match_channels(listing := Listing("", [Case("a", ["a_adc.nii", "a_t2w.nii"])]), ["T2", "ADC"])
    assert listing.cases[0].channels == [1, 0]
    brats.match_channels(listing := Listing("", [Case("a", ["a_t1.nii", "a_t2.nii"])]), ["T2", "FLAIR"])
    assert not listing.cases and "Give one of each" in listing.problems[0].message


def from_table(root, columns, model=None, **options):
    """The channels' names, and which file each is read from."""
    cells = ",".join(f"a_{name}.nii" for name in columns)
    (root / "list.csv").write_text(f"case,{','.join(f'image_{name}' for name in columns)},label\na,{cells},a.nii\n")
    options = read_options(datalist=root / "list.csv", **options)
    listing = source.Data(options, for_inference=bool(model), expected=lambda: source.Expected(model)).listing
    (case,) = listing.cases
    return listing.channels, [case.image[at].rpartition("_")[2][:-4] for at in case.channels or range(len(columns))]


@pytest.mark.parametrize("columns", [["t2", "adc"], ["adc", "t2"]])
def test_a_tables_columns_are_matched_by_name(columns, tmp_path):
    assert from_table(tmp_path, columns) == (columns, columns)
    assert from_table(tmp_path, columns, ["T2w", "ADC"])[1] == ["t2", "adc"]
    assert from_table(tmp_path, columns, modality=["T2", "diffusion"]) == (["T2", "diffusion"], ["t2", "adc"])
    assert from_table(tmp_path, columns, ["channel_0", "channel_1"])[1] == columns
    with pytest.raises(UserError, match="--modality"):
        from_table(tmp_path, columns, ["t2", "dwi"])
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "T2", "1": "ADC"}}')
    assert from_table(tmp_path, columns, ["ADC", "T2"], dataset_dir=tmp_path)[1] == ["adc", "t2"]


def test_rows_that_fill_other_columns_are_refused(tmp_path):
    (tmp_path / "list.csv").write_text("image_t2,image_adc,image_dwi\na.nii,b.nii,\nc.nii,,d.nii\n")
    with pytest.raises(UserError, match=r"as \['t2', 'dwi'\], and others as \['t2', 'adc'\]"):
        len(Data(read_options(datalist=tmp_path / "list.csv"), for_inference=True).everything)


def test_a_run_that_began_without_the_columns_names_goes_on(tmp_path):
    for name in ("checkpoints/step_000000003.pt", "run.json", "models/plan.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"channels": ["channel_0", "channel_1"]}')
    assert from_table(tmp_path, ["t2", "adc"], output_dir=tmp_path) == (None, ["t2", "adc"])


def test_an_ensemble_scores_the_same_on_swapped_values(dataset, reference_run, tmp_path):
    model = reference_run / "models/model.pt"
    for name, data in {"same": dataset, "swapped": swapped(dataset, tmp_path / "data")}.items():
        harness.start("evaluate", data, tmp_path / name, checkpoint=[str(model)] * 2).succeed()
    rows = read_table(tmp_path / "same/cases.csv")
    assert any(row["dice"] for row in rows)
    assert read_table(tmp_path / "swapped/cases.csv") == rows


@pytest.mark.parametrize(
    ("classes", "unscored"),
    [({"liver": 1}, ["left kidney"]), ({"liver": 1, "left kidney": 2}, None), (None, ["liver"])],
)
def test_a_class_that_nobody_drew_is_not_scored(tmp_path, classes, unscored):
    cases = {name: (image, np.minimum(label, 1), affine) for name, (image, label, affine) in forms.organs(5).items()}
    if classes:
        forms.nnunet(tmp_path, cases, labels={"background": 0, **classes})
    else:
        forms.folders(tmp_path, cases)
    data = PlainData(read_options(dataset_dir=tmp_path, cache_mode="off"), expected=lambda: Expected(labels=MODEL))
    assert data.unscored(data.checked.labels) == (dict.fromkeys(cases, unscored) if unscored else {})


def test_a_plan_follows_swapped_values_and_a_host_refuses_them(dataset, reference_run, tmp_path):
    data, path = swapped(dataset, tmp_path / "data"), reference_run / "models/plan.json"
    training, host = planner(data, plan=path), planner(data, plan=path)
    training.prepare()
    assert training.plan().labels.classes == {"organ": [2], "lesion": [1]}
    assert training.plan().labels.class_indices == Plan.load(path).labels.class_indices
    with pytest.raises(UserError, match="built for"):
        host.confirm()


def bare(bundle, inputs, outputs, layout="state dict", **options):
    """The plan of Swin UNETR weights that have none."""
    tensors = {"swinViT.patch_embed.proj.weight": torch.zeros(12, inputs), "out.conv.conv.weight": torch.zeros(outputs)}
    published = {"channels": brats.MODALITIES if bundle == "brats" else ["CT"], "classes": bundle}
    rules = SwinRules(read_options(**options), "", "", "RAS", None, {"scheme": "zscore"}, [32] * 3, published)
    return rules.without_data(Weights(tensors, layout, False))


def test_only_the_scripts_models_are_taken_for_the_published_ones():
    assert bare("btcv", 1, 14, "research segmentation").labels.classes["liver"] == [6]
    assert bare("brats", 4, 3, "research segmentation").labels == Labels.of_brats("brats2021")
    assert not bare("btcv", 1, 14, legacy_merging=True).labels.are_named
    with pytest.raises(UserError, match=r"_channels FLAIR,T1ce,T1,T2.*--weights_classes TC,WT,ET.*--legacy_merging"):
        bare("brats", 4, 3)
    with pytest.raises(UserError, match="--weights_channels"):
        bare("btcv", 2, 3, "research segmentation")


def test_bare_brats_weights_follow_what_is_stated():
    stated = {"weights_channels": "t1c,t1,t2,flair", "weights_classes": "et,tc,wt", "legacy_merging": False}
    plan = bare("brats", 4, 3, **stated)
    assert plan.channels == ["T1ce", "T1", "T2", "FLAIR"]
    scored = naming.for_bare_weights(plan.labels, Labels.of_brats("decathlon"), read_options(**stated))
    logits = torch.tensor([[-1, -1, -1, 1], [-1, -1, 1, 1], [-1, 1, 1, 1.0]])
    for labels, values in ((plan.labels, [0, 2, 1, 4]), (scored, [0, 1, 2, 3])):
        assert labels.to_values(labels.decide(logits).numpy()).tolist() == values


@pytest.mark.parametrize(
    ("theirs", "stated", "values"),
    [
        (declared(a=1, b=2), None, "--weights_classes a,b"),
        (Labels.of_dataset({}, [3, 7]), None, "--weights_classes label_3,label_7"),
        (declared(a=1, b=2), "B,A", [0, 2, 1]),
        (declared(a=1), "b,a", [0, 3, 1]),
        (Labels.of_dataset({}, [3, 7]), "label_7,label_3", [0, 7, 3]),
        (declared(a=1, c=2), "a,b", "cannot be matched.*--weights_classes"),
    ],
)
def test_bare_weights_are_scored_by_the_stated_names_alone(theirs, stated, values):
    own = bare("btcv", 1, 3, "research segmentation", weights_classes=stated).labels
    if isinstance(values, str):
        with pytest.raises(UserError, match=values):
            naming.for_bare_weights(own, theirs, read_options(weights_classes=stated))
    else:
        assert naming.for_bare_weights(own, theirs, read_options(weights_classes=stated)).values == values


def test_checkpoints_whose_order_differs_or_is_unknown_are_not_averaged(dataset, reference_run, tmp_path):
    model, other = reference_run / "models/model.pt", shutil.copy(reference_run / "models/model.pt", tmp_path)

    def error(**flags):
        return harness.start("inference", dataset / "imagesTr", tmp_path / "masks", **flags).wait().error

    assert "nothing says that it has the channels" in error(checkpoint=[str(model), other])
    plan = Plan.beside(model)
    replace(plan, labels=declared(lesion=1, organ=2)).save(tmp_path / "plan.json")
    assert "cannot be averaged" in error(checkpoint=[str(model), other])
    assert "in this order" in error(checkpoint=model, plan=tmp_path / "plan.json")


@pytest.mark.parametrize("by_plan", [False, True])
def test_score_matches_the_predictions_classes(by_plan, dataset, reference_run, tmp_path):
    masks, data = shutil.copytree(dataset / "labelsTr", tmp_path / "masks"), swapped(dataset, tmp_path / "data")
    flags = {"predicted_classes": reference_run / "models/plan.json"} if by_plan else {}
    if not by_plan:
        shutil.copy(dataset / "dataset.json", masks)
    score(str(masks), str(data / "labelsTr"), output=tmp_path / "cases.csv", **flags)
    assert {row["dice"] for row in read_table(tmp_path / "cases.csv")} == {1}


def test_score_recodes_brats_predictions(reference_run, tmp_path):
    plan = Plan.load(reference_run / "models/plan.json")
    replace(plan, labels=Labels.of_brats("decathlon")).save(tmp_path / "plan.json")
    masks = phantoms.write_brats(tmp_path / "made", 1, "decathlon", (24, 24, 20)) / "labelsTr"
    true = phantoms.write_brats(tmp_path / "true", 1, "brats2023", (24, 24, 20))
    next(masks.iterdir()).rename(masks / "BraTS-GLI-00000-000.nii.gz")
    score(str(masks), str(true), output=tmp_path / "cases.csv", predicted_classes=tmp_path / "plan.json")
    assert [row["dice"] for row in read_table(tmp_path / "cases.csv")] == [1, 1, 1]


def test_the_log_names_the_classes_that_stop_the_mirroring(tmp_path, caplog):
    forms.nnunet(tmp_path, forms.organs(5), labels={"background": 0, "RV": 1, "MYO": 3, "LV": 2})
    with caplog.at_level(logging.INFO, "rankwise"):
        (sided := planner(tmp_path)).prepare()
    assert sided.plan().mirror_axes == [1, 2]
    assert "['RV', 'LV']" in caplog.text and "--mirror_axes 0,1,2" in caplog.text


@pytest.mark.parametrize(
    ("name", "scale", "shift", "scheme"),
    [
        ("CT", 1, -100, "window"),
        ("CT", 1, 1000, "zscore"),
        ("CT", 0.003, 0, "zscore"),
        (None, 1, -100, "zscore"),
        (None, 10, -2000, "window"),
    ],
)
def test_a_ct_window_is_only_for_hounsfield_units(name, scale, shift, scheme, tmp_path):
    cases = {case: (image.clip(10) * scale + shift, *rest) for case, (image, *rest) in forms.organs(5).items()}
    forms.folders(tmp_path, {case: (image.astype(np.float32), *rest) for case, (image, *rest) in cases.items()})
    options = read_options(dataset_dir=tmp_path, cache_mode="off", modality=name)
    rules = SwinRules(options, "", "", "RAS", None, {"scheme": "window", "low": -175, "high": 250}, [32] * 3, {})
    assert rules.from_data(Data(options).checked).normalization[0]["scheme"] == scheme
