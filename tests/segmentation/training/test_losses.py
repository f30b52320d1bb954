"""The loss against MONAI's, and the properties that the engine relies on."""

import pytest
import torch
from monai import losses
from torch.nn import functional as F

from rankwise.core.engine.objective import GlobalBatchLoss
from rankwise.errors import UserError
from rankwise.segmentation.training.losses import DiceCELoss
from rankwise.segmentation.training.supervision import DeepSupervision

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
    assert DeepSupervision(DiceCELoss(True, ignore=True)).spans_batch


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


ANNOTATED = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0], [1, 1, 0, 1]], dtype=torch.bool)


def partial_example(sigmoid):
    logits, target = example(sigmoid)
    if not sigmoid:
        target[1][target[1] == 1] = target[2][target[2] == 2] = 0
    return logits, target


def plainly(logits, target, sigmoid, batch, first):
    """The loss under `ANNOTATED`, a sample and a class at a time."""
    overlap, total, cross_entropy = torch.zeros(3, 4), torch.zeros(3, 4), 0
    for row, drawn in enumerate(ANNOTATED):
        shares = logits[row].sigmoid() if sigmoid else logits[row].softmax(0)
        for index in drawn.nonzero().flatten():
            true = (target[row, index] == 1) if sigmoid else (target[row, 0] == index)
            share = shares[index] + (0 if sigmoid or index else shares[~drawn].sum(0))
            overlap[row, index], total[row, index] = share[true].sum(), share.sum() + true.sum()
            cross_entropy -= share[true].log().sum() + (F.logsigmoid(-logits[row, index])[~true].sum() * sigmoid)
    if batch:
        overlap, total = overlap.sum(0, keepdim=True), total.sum(0, keepdim=True)
    return cross_entropy / target.numel() + 1 - ((2 * overlap + 1e-5) / (total + 1e-5))[:, first:].mean()


@both_modes
@both_poolings
@pytest.mark.parametrize("include_background", [False, True])
def test_undrawn_classes_are_left_out_or_merged_with_the_background(sigmoid, batch, include_background):
    logits, target = partial_example(sigmoid)
    expected = plainly(logits, target, sigmoid, batch, first=int(not (sigmoid or include_background)))
    assert_same_loss(DiceCELoss(sigmoid, batch, include_background)(logits, target, ANNOTATED), expected, logits)


@both_modes
@both_poolings
@pytest.mark.parametrize("ignore", [False, True])
def test_no_head_pays_for_finding_an_undrawn_class_in_the_background(sigmoid, batch, ignore):
    logits, target = partial_example(sigmoid)
    if ignore:
        target[:, :, :2] = 255
    objective = DeepSupervision(GlobalBatchLoss(DiceCELoss(sigmoid, batch, True, ignore=ignore)))
    other = logits.detach().clone()
    if sigmoid:
        other[1, 1] = 9
    else:
        other[1, [0, 1]] = other[1, [1, 0]]
    first, second = ([x, x[:, :, ::2, ::2, ::2][..., :5]] for x in (logits, other))
    torch.testing.assert_close(*(objective(heads, target, annotated=ANNOTATED) for heads in (first, second)))
    assert not torch.isclose(objective(first, target), objective(second, target), rtol=1e-5)


def test_soft_labels_with_undrawn_classes_equal_indices():
    logits, target = partial_example(False)
    shares = F.one_hot(target[:, 0].long(), 4).movedim(-1, 1).float()
    assert_same_loss(DiceCELoss()(logits, shares, ANNOTATED), DiceCELoss()(logits, target, ANNOTATED), logits)


def test_a_case_with_nothing_drawn_teaches_nothing():
    logits, target = example(False)
    loss = DiceCELoss()(logits, target.zero_(), torch.arange(4).expand(3, 4) == 0)
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


def test_a_loss_that_cannot_leave_a_class_out_is_refused_and_so_is_a_sample_that_does_not_say_which():
    with pytest.raises(UserError, match="DiceFocalLoss of monai"):
        DeepSupervision(losses.DiceFocalLoss()).expect_undrawn()
    objective = DeepSupervision(DiceCELoss())
    objective.expect_undrawn()
    with pytest.raises(UserError, match="dropped"):
        objective(*example(False))
