"""Classes that are rare or small: how often they are sampled, and whether resampling keeps them."""

import shutil
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch

import harness
import rankwise
from harness import losses, mishap, train
from rankwise.core.engine.order import Order
from rankwise.files import write_json
from rankwise.reading import read_json
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.sampling.partial import annotated_outputs
from rankwise.segmentation.sampling.rare import RareClasses, centred_on
from rankwise_tools.data import phantoms
from rankwise_tools.data.erasure import erased_classes

LABELS = Labels([0, 1, 2, 5], {"organ": [1], "cyst": [2], "stone": [5]})
VALUES = [[0, 1, *[2] * (case % 4 == 0), *[5] * (case in (3, 9))] for case in range(40)]


def test_a_rare_class_gets_the_share_of_a_common_one_from_its_own_cases():
    rare, order = RareClasses(LABELS, VALUES), Order(40, 2, 0)
    chosen = Counter(rare.choose(0, seed, order) for seed in range(2000))
    assert chosen.keys() == {(0, None), (3, 2), (9, 2)}
    assert 1 - chosen[0, None] / 2000 == pytest.approx(0.95 / 9, abs=0.02)
    assert not RareClasses(LABELS, VALUES[:4]).holders


def test_a_partitioned_rank_is_given_only_its_own_cases():
    rare, order = RareClasses(LABELS, VALUES), Order(40, 2, 0, shards=2)
    assert [{rare.choose(usual, seed, order)[0] for seed in range(200)} for usual in (0, 1)] == [{0}, {1, 3, 9}]


def test_a_patch_is_centred_on_the_rare_class_in_any_slot_and_on_a_small_one_as_often_as_on_a_large():
    label = np.zeros((1, 40, 40, 40), np.uint8)
    label[0, :15], label[0, 35, 35, 35] = 1, 3
    case = rankwise.Compactd(LABELS)({"image": label.astype(np.float32), "label": label})

    def share(case, foreground_share):
        cut = rankwise.RandPatchd([8, 8, 8], foreground_share).set_random_state(0)
        return np.mean([bool((cut(case)["label"] == 3).any()) for _ in range(100)])

    assert share(centred_on(case, 2), 0) == 1
    assert share(case, 1) == pytest.approx(0.5, abs=0.15)
    assert centred_on(case, 1) is case


def test_a_class_that_no_training_case_has_drawn_is_taught_as_absent_unless_the_weights_may_know_it(caplog):
    undrawn = [["stone"], ["cyst", "stone"]]
    assert annotated_outputs(LABELS, undrawn, False).tolist() == [[1, 1, 1, 1], [1, 1, 0, 1]]
    assert annotated_outputs(LABELS, undrawn, True).tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert caplog.text.count("No training case has stone drawn") == 2


def test_thin_and_tiny_classes_are_erased_and_bulky_ones_are_not():
    label = np.zeros((30, 30, 30), np.uint8)
    label[3:15, 3:15, 3:15], label[:, :, 18], label[22, 22, 22] = 1, 2, 3
    assert erased_classes(label, LABELS, [1, 1, 1], [3, 3, 3]) == ["cyst", "stone"]
    assert erased_classes(label, LABELS, [1, 1, 1], [1, 1, 1]) == []


@pytest.fixture(scope="module")
def with_stone(dataset, tmp_path_factory):
    """One voxel of one case has a further class."""
    root = shutil.copytree(dataset, tmp_path_factory.mktemp("rare") / "data")
    label = np.asarray(nib.load(path := root / "labelsTr/case_004.nii.gz").dataobj).copy()
    label[1, 1, 1] = 3
    phantoms.save(path, label, np.eye(4))
    description = read_json(root / "dataset.json")
    description["labels"]["3"] = "stone"
    write_json(root / "dataset.json", description)
    return root


def test_check_names_a_rare_class_and_warns_that_the_spacing_would_erase_it(with_stone):
    flags = "--bundle", "swin_unetr_btcv", "--quick", "--fold", "all", "--modality", "CT"
    output = harness.command("check", with_stone, *flags).succeed().output
    assert "erase most or all of the class stone in 1 of the 1 case that has it, such as case_004" in output
    assert "class organ in" not in output
    assert "stone, in 1 of 10 training cases, gets 10.0% of them" in output


def test_check_takes_a_plan_that_keeps_each_cases_slices(with_stone):
    output = harness.command("check", with_stone, "--preset", "2d", "--fold", "all").succeed().output
    assert "stone, in 1 of 10 training cases" in output and "erase" not in output


@pytest.mark.slow
def test_rare_classes_are_drawn_alike_on_any_ranks_and_an_earlier_run_goes_on_without(with_stone, tmp_path):
    flags = {"fold": "all", "patch_size": "8,8,8"}
    usual = train(with_stone, tmp_path / "usual", oversample_rare=False, **flags).succeed().folder
    one = train(with_stone, tmp_path / "one", **flags).succeed().folder
    two = train(with_stone, tmp_path / "two", ranks=2, num_workers=1, **flags).succeed().folder
    assert losses(two) == pytest.approx(losses(one), abs=1e-4) != losses(usual)
    old = tmp_path / "old"
    train(with_stone, old, oversample_rare=False, overlay=mishap("SIGTERM", 1, tmp_path), **flags).wait()
    saved = torch.load(path := max(old.glob("checkpoints/*.pt")), weights_only=True)
    del saved["settings"]["oversample_rare"]  # as a checkpoint of format 1 is, once it is upgraded
    torch.save(saved, path)
    (tmp_path / "struck").unlink()
    for _ in range(2):
        train(with_stone, old, overlay=mishap("SIGTERM", 2, tmp_path), **flags).wait()
    assert losses(old) == losses(usual)
