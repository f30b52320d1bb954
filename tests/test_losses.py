"""The loss against MONAI's, and the properties that the engine relies on."""

import pytest
import torch
from monai import losses
from torch.nn import functional as F

from rankwise.train.engine.losses import DiceCELoss
from rankwise.train.engine.objective import Objective

both_modes = pytest.mark.parametrize("sigmoid", [False, True])
both_poolings = pytest.mark.parametrize("batch", [False, True])


def example(sigmoid):
    torch.manual_seed(0)
    logits = (3 * torch.randn(3, 4, 10, 12, 11)).requires_grad_()
    if sigmoid:
        return logits, torch.randint(0, 2, logits.shape, dtype=torch.uint8)
    return logits, torch.randint(0, 3, (3, 1, 10, 12, 11), dtype=torch.uint8)  # the last class is absent


def assert_same_loss(actual, expected, logits):
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-9)


@both_poolings
@pytest.mark.parametrize("include_background", [False, True])
def test_softmax_matches_monai(batch, include_background):
    logits, target = example(False)
    options = {"batch": batch, "include_background": include_background, "lambda_ce": 0.5}
    expected = losses.DiceCELoss(softmax=True, to_onehot_y=True, **options)(logits, target)
    assert_same_loss(DiceCELoss(**options)(logits, target), expected, logits)


@both_poolings
def test_sigmoid_matches_monai(batch):
    logits, target = example(True)
    dice = losses.DiceLoss(sigmoid=True, batch=batch)(logits, target.float())
    expected = dice + F.binary_cross_entropy_with_logits(logits, target.float())
    assert_same_loss(DiceCELoss(sigmoid=True, batch=batch)(logits, target), expected, logits)


@both_modes
@both_poolings
def test_ignoring_voxels_equals_cutting_them_off(sigmoid, batch):
    logits, target = example(sigmoid)
    target[:, :, 6:] = 255
    expected = DiceCELoss(sigmoid, batch, lambda_ce=4 if sigmoid else 1)(logits[:, :, :6], target[:, :, :6])
    assert_same_loss(DiceCELoss(sigmoid, batch, ignore=True)(logits, target), expected, logits)


@both_poolings
def test_regions_with_an_ignore_label_divide_by_the_batchs_annotated_voxels_as_nnunet_does(batch):
    logits, target = example(True)
    target[0, :, 2:] = 255
    annotated = target[:, :1] != 255
    terms = F.binary_cross_entropy_with_logits(logits, (target * annotated).float(), reduction="none")
    expected = (terms * annotated).sum() / annotated.sum() + DiceCELoss(True, batch, lambda_ce=0, ignore=True)(
        logits, target
    )
    assert_same_loss(DiceCELoss(True, batch, ignore=True)(logits, target), expected, logits)
    assert Objective(DiceCELoss(True, ignore=True)).spans_batch


@both_modes
def test_a_wholly_ignored_batch_teaches_nothing(sigmoid):
    logits, target = example(sigmoid)
    loss = DiceCELoss(sigmoid, ignore=True)(logits, target.fill_(255))
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


@both_modes
@both_poolings
def test_statistics_can_be_taken_sample_by_sample(sigmoid, batch):
    logits, target = example(sigmoid)
    target[0, :, :3] = 255
    loss = DiceCELoss(sigmoid, batch, ignore=True)
    samples = list(zip(logits.split(1), target.split(1), strict=True))
    rows = [loss.statistics(*sample) for sample in samples]
    torch.testing.assert_close(loss.reduce(*map(torch.cat, zip(*rows, strict=True))), loss(logits, target))
    if not (batch or sigmoid):
        torch.testing.assert_close(sum(loss(*sample) for sample in samples) / 3, loss(logits, target))


@both_modes
def test_half_precision_logits_are_scored_in_fp32(sigmoid):
    logits, target = example(sigmoid)
    logits = logits.bfloat16()
    with torch.autocast("cpu"):
        actual = DiceCELoss(sigmoid)(logits, target)
    assert torch.equal(actual, DiceCELoss(sigmoid)(logits.float(), target))


def test_a_target_of_the_other_mode_is_refused():
    with pytest.raises(ValueError, match="sigmoid=True"):
        DiceCELoss()(*example(True))
    with pytest.raises(ValueError, match="mask per channel"):
        DiceCELoss(sigmoid=True)(*example(False))
