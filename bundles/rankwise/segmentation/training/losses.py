"""Segmentation losses."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rankwise.segmentation.data.labels import IGNORED


class DiceCELoss(nn.Module):
    """nnU-Net's loss, reported as cross-entropy + (1 - mean soft Dice) and computed in fp32.

    `statistics` sums over each sample's voxels and `reduce` turns the sums into the loss, so that ranks can exchange
    a few numbers in between.

    `annotated`, (B, C), is False for a class that was not drawn in a sample's case. That class adds nothing to the
    sample's sums. Under a softmax, what is labelled background may be the background or any such class, so their
    probabilities are added up (the marginal loss of Shi et al., Medical Image Analysis 2021).

    Args:
        sigmoid: the target is a 0/1 mask per channel, (B, C, ...), and every channel counts in Dice. Otherwise it
            holds class indices, (B, 1, ...), or each class's share, (B, C, ...).
        batch: pool the samples before dividing, which steadies a class that most patches lack. Otherwise the loss is
            the mean of the samples' own losses.
        include_background: count class 0 in Dice. Cross-entropy always counts it.
        lambda_ce: the weight of cross-entropy.
        smooth: added above and below the line of Dice.
        ignore: leave out the voxels whose target is 255, at the cost of a few more passes over the logits. With
            `sigmoid`, cross-entropy is then summed over the channels and divided by the batch's annotated voxels.
    """

    averages_regions = False  # a checkpoint can ask that cross-entropy be a mean over the channels even with `ignore`

    def __init__(
        self,
        sigmoid: bool = False,
        batch: bool = False,
        include_background: bool = False,
        lambda_ce: float = 1.0,
        smooth: float = 1e-5,
        ignore: bool = False,
    ) -> None:
        super().__init__()
        if lambda_ce < 0 or smooth < 0:
            raise ValueError(f"lambda_ce and smooth must not be negative, but are {lambda_ce} and {smooth}.")
        self.sigmoid = sigmoid
        self.batch = batch
        self.include_background = include_background
        self.lambda_ce = lambda_ce
        self.smooth = smooth
        self.ignore = ignore

    @property
    def pools_voxels(self) -> bool:
        """Whether cross-entropy needs the whole global batch, even where Dice does not."""
        return self.sigmoid and self.ignore and self.lambda_ce > 0 and not self.averages_regions

    def forward(self, logits: Tensor, target: Tensor, annotated: Tensor | None = None) -> Tensor:
        further = {} if annotated is None else {"annotated": annotated}  # a subclass's `statistics` may not take it
        return self.reduce(*self.statistics(logits, target, **further))

    def statistics(self, logits: Tensor, target: Tensor, annotated: Tensor | None = None) -> tuple[Tensor, ...]:
        """Per sample: Dice's overlap and total, (B, classes), then summed cross-entropy and its term count, (B,)."""
        expected = (len(logits), logits.shape[1] if self.sigmoid else 1, *logits.shape[2:])
        is_soft = not self.sigmoid and target.shape == logits.shape
        if target.shape != expected and not is_soft:
            kind = "a mask per channel" if self.sigmoid else "class indices; for masks, set sigmoid=True"
            raise ValueError(f"The target has shape {tuple(target.shape)}, but the loss needs {expected} ({kind}).")
        if logits.shape[1] == 1 and not self.sigmoid:
            raise ValueError("A softmax over one channel is constant. Set sigmoid=True, or add a background channel.")
        if annotated is not None and annotated.shape != logits.shape[:2]:
            raise ValueError(f"annotated has shape {tuple(annotated.shape)}, not {tuple(logits.shape[:2])}.")
        # `as_subclass` sheds a MetaTensor's bookkeeping.
        logits = logits.as_subclass(Tensor).float().flatten(2).contiguous()
        target = target.as_subclass(Tensor).flatten(2)
        valid = None
        terms = logits.new_full((len(logits),), target.shape[1:].numel())
        if self.ignore:
            valid = target != IGNORED
            target = target * valid
            terms = valid.sum((1, 2)).float()
        if is_soft or self.pools_voxels:
            terms = terms / target.shape[1]
        if is_soft:
            are_shares, message = (target.sum(1) < 1.5).all(), "The target's channels overlap. Set sigmoid=True."
            if target.is_cpu and not are_shares:
                raise ValueError(message)
            torch._assert_async(are_shares, message)  # asking a device would be a wait
        elif target.is_floating_point() and not self.sigmoid:
            torch._assert_async(
                (target.frac() == 0).all(), "Soft labels need a channel for each class, or sigmoid=True."
            )
        if annotated is not None:
            drawn = annotated.as_subclass(Tensor).bool()[..., None]
            if self.sigmoid:
                valid, target = drawn if valid is None else valid & drawn, target * drawn
            else:
                logits = _undrawn_in_background(logits, drawn)
        sums = _sigmoid_sums if self.sigmoid else _soft_sums if is_soft else _softmax_sums
        overlap, total, cross_entropy = sums(logits, target, valid)
        first = 0 if self.sigmoid or self.include_background else 1
        return overlap[:, first:], total[:, first:], cross_entropy, terms

    def reduce(self, *statistics: Tensor) -> Tensor:
        """The loss over all the rows given."""
        if self.batch:
            statistics = tuple(rows.sum(0, keepdim=True) for rows in statistics)
        overlap, total, cross_entropy, terms = statistics
        if self.pools_voxels:
            cross_entropy, terms = cross_entropy.sum(), terms.sum()
        dice = (2 * overlap + self.smooth) / (total + self.smooth).clamp_min(1e-8)
        return self.lambda_ce * (cross_entropy / terms.clamp_min(1)).mean() + 1 - dice.mean()


def _masked(values: Tensor, valid: Tensor | None) -> Tensor:
    return values if valid is None else values * valid


def _undrawn_in_background(logits: Tensor, drawn: Tensor) -> Tensor:
    """Logits whose softmax gives class 0 the probabilities of the undrawn classes too, and leaves those with none."""
    never = torch.finfo(logits.dtype).min  # not -inf, which a soft label's 0 would turn into NaN
    background, classes, drawn = logits[:, :1], logits[:, 1:], drawn[:, 1:]
    merged = torch.cat([background, classes.masked_fill(drawn, never)], 1).logsumexp(1, keepdim=True)
    return torch.cat([merged, classes.masked_fill(~drawn, never)], 1)


def _sigmoid_sums(logits: Tensor, target: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    target = target.float()
    probabilities = _masked(logits.sigmoid(), valid)
    cross_entropy = _masked(F.binary_cross_entropy_with_logits(logits, target, reduction="none"), valid)
    return (probabilities * target).sum(2), probabilities.sum(2) + target.sum(2), cross_entropy.sum((1, 2))


def _soft_sums(logits: Tensor, target: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    log_probabilities = logits.log_softmax(1)
    probabilities = _masked(log_probabilities.exp(), valid)
    return (
        (probabilities * target).sum(2),
        probabilities.sum(2) + target.sum(2),
        -(log_probabilities * target).sum((1, 2)),
    )


def _softmax_sums(logits: Tensor, target: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    index = target.long()
    log_probabilities = logits.log_softmax(1)
    log_true = log_probabilities.gather(1, index)
    overlap = _sum_by_class(_masked(log_true.exp(), valid), index, logits.shape[1])
    present = _sum_by_class(_masked(torch.ones_like(log_true), valid), index, logits.shape[1])
    predicted = _masked(log_probabilities.exp(), valid).sum(2)
    return overlap, predicted + present, -_masked(log_true, valid).sum((1, 2))


def _sum_by_class(values: Tensor, index: Tensor, classes: int) -> Tensor:
    """Sum (B, 1, voxels) values into (B, classes), without a one-hot copy of `index`.

    `scatter_add` adds one value at a time. Short runs keep fp32 accurate, and keep a GPU's atomic additions apart.
    """
    run = 1024
    values, index = (F.pad(part, (0, -part.shape[2] % run)).view(len(part), -1, run) for part in (values, index))
    return values.new_zeros(*values.shape[:2], classes).scatter_add(2, index, values).sum(1)
