"""The pre-training network, its loss and its views."""

import pytest
import torch
import torch.nn.functional as F
from monai.losses import ContrastiveLoss
from torch.utils.data import default_collate

from rankwise.errors import UserError
from rankwise.extras.pretraining.network import PretrainingLoss, SwinPretrainer
from rankwise.extras.pretraining.views import RandViewsd


def views(image, seed, **options):
    return RandViewsd(**options).set_random_state(seed)({"image": image})


def random_batch(size):
    torch.manual_seed(0)
    shape = (size, 2, 1, 4, 4, 4)
    output = {
        "rotation": torch.randn(size, 2, 4),
        "embedding": torch.randn(size, 2, 8),
        "reconstruction": torch.randn(shape),
    }
    return output, {"rotation": torch.randint(4, (size, 2)), "reconstruction": torch.randn(shape)}


def test_a_small_patch_trains_every_parameter():
    torch.manual_seed(0)
    network, loss = SwinPretrainer(2, 12), PretrainingLoss()
    network.check_patch_size((32, 64, 32))
    batch = default_collate([views(torch.rand(2, 32, 64, 32), seed, axes=(0, 2)) for seed in range(2)])
    output = network(batch["image"])
    assert output["reconstruction"].shape == batch["image"].shape == (2, 2, 2, 32, 64, 32)
    before = loss(output, batch["label"])
    before.backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert all(parameter.grad.any() for parameter in network.swinViT.parameters())
    torch.optim.AdamW(network.parameters(), 1e-5).step()
    with torch.no_grad():
        assert loss(network(batch["image"]), batch["label"]) < before
    with pytest.raises(UserError, match="patch_size"):
        network.check_patch_size((32, 32, 32))


def test_loss_is_the_sum_of_the_three_objectives():
    output, target = random_batch(3)
    expected = (
        F.cross_entropy(output["rotation"].flatten(0, 1), target["rotation"].flatten())
        + ContrastiveLoss(temperature=0.5)(*output["embedding"].unbind(1))
        + F.l1_loss(output["reconstruction"], target["reconstruction"])
    )
    torch.testing.assert_close(PretrainingLoss()(output, target), expected)


def test_statistics_depend_on_their_sample_alone():
    loss, (output, target) = PretrainingLoss(), random_batch(3)
    parts = [
        loss.statistics({key: output[key][rows] for key in output}, {key: target[key][rows] for key in target})
        for rows in (slice(0, 1), slice(1, 3))
    ]
    torch.testing.assert_close(loss.reduce(*map(torch.cat, zip(*parts, strict=True))), loss(output, target))


def test_one_half_precision_sample_has_finite_gradients():
    output, target = random_batch(1)
    output = {key: value.bfloat16().requires_grad_() for key, value in output.items()}
    with torch.autocast("cpu"):
        assert all(row.dtype == torch.float32 for row in PretrainingLoss().statistics(output, target))
        PretrainingLoss()(output, target).backward()
    assert all(value.grad.isfinite().all() for value in output.values())


def test_views_are_turned_and_partly_corrupted():
    image = torch.rand(2, 12, 20, 20) + 2
    original, turns, noisy, pasted = image.clone(), set(), [], []
    for seed in range(20):
        sample = views(image, seed)
        label = sample["label"]
        for view, clean, turn in zip(sample["image"], label["reconstruction"], label["rotation"].tolist(), strict=True):
            assert torch.equal(clean, image.rot90(turn, (2, 3)))
            turns.add(turn)
            noisy.append((view < 2).float().mean())
            pasted.append(((view >= 2) & (view != clean)).float().mean())
    assert turns == {0, 1, 2, 3}
    assert 0.1 < max(noisy) < 0.32 and 0.1 < max(pasted) < 0.32
    assert torch.equal(image, original)


def test_views_depend_only_on_the_seed():
    image = torch.rand(1, 8, 16, 16)
    state = torch.get_rng_state()
    torch.testing.assert_close(views(image, 1), views(image, 1), atol=0, rtol=0)
    assert not torch.equal(views(image, 1)["image"], views(image, 2)["image"])
    assert torch.equal(state, torch.get_rng_state())


def test_views_refuse_what_cannot_be_turned():
    with pytest.raises(UserError, match=r"patch_size is \[32, 64, 32\]"):
        views(torch.zeros(1, 32, 64, 32), 0)
    with pytest.raises(UserError, match="axes"):
        RandViewsd(axes=(2, -1))
