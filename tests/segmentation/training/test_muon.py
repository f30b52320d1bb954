"""`Muon` is torch's on a convolution's weights as a matrix, and AdamW on the rest."""

import copy

import pytest
import torch
from torch import nn

import harness
from rankwise import Muon, Predictor
from rankwise.segmentation.training.muon import orthogonalised
from rankwise_tools.data import phantoms

SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.9, 0.95), "fused": True}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(1, 16, 3), nn.Conv3d(16, 24, 3)).to(memory_format=torch.channels_last_3d)


def loss(net, seed):
    return net(torch.randn(2, 1, 8, 8, 8, generator=torch.Generator().manual_seed(seed))).square().mean()


def train(net, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss(net, seed).backward()
        optimizer.step()
    return net.state_dict()


@pytest.mark.parametrize("shape", [(16, 432), (48, 16), (32, 32)])
def test_singular_values_come_near_one_and_their_vectors_stay(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = left.T @ orthogonalised([left * torch.logspace(-3, -5, min(shape)) @ right])[0] @ right.T
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25
    torch.testing.assert_close(values, values.diag().diag(), atol=5e-3, rtol=0)


def test_directions_without_a_gradient_get_no_step():
    torch.manual_seed(0)
    assert not orthogonalised([torch.zeros(16, 32)])[0].any()
    values = torch.linalg.svdvals(orthogonalised([torch.randn(96, 1) @ torch.randn(1, 2592)])[0])
    assert values[0] > 0.65 and values[1] < 0.01


def test_a_matrix_gets_in_a_batch_what_it_gets_alone():
    torch.manual_seed(0)
    matrices = [torch.randn(16, 432) * 1e-6, torch.randn(48, 16) * 1e3, torch.zeros(16, 16)]
    torch.testing.assert_close(orthogonalised(matrices), [orthogonalised([matrix])[0] for matrix in matrices])


def test_steps_equal_those_of_torchs_muon_and_adamw(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # so that torch's Muon iterates in fp32
    net = network()
    start = [weight.detach().clone() for weight in net.parameters()]
    twins = [nn.Parameter(weight.flatten(1).clone() if n == 2 else weight.clone()) for n, weight in enumerate(start)]
    optimizers = [
        Muon(net.parameters(), **SETTINGS),
        torch.optim.Muon([twins[2]], 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([*twins[:2], twins[3]], **SETTINGS),
    ]
    for _ in range(3):
        for weight, twin in zip(net.parameters(), twins, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = torch.empty_like(twin).copy_(weight.grad.reshape_as(twin))
        for optimizer in optimizers:
            optimizer.step()
    for n, (weight, twin) in enumerate(zip(net.parameters(), twins, strict=True)):
        error = (weight - twin.reshape_as(weight)).norm() / (weight - start[n]).norm()
        assert error < (1e-4 if n == 2 else 1e-6) and weight.grad is not None


def test_it_continues_exactly_from_its_state():
    whole, parts = network(), network()
    expected = train(whole, Muon(whole.parameters(), **SETTINGS), range(4))
    train(parts, first := Muon(parts.parameters(), **SETTINGS), range(2))
    (second := Muon(parts.parameters(), **SETTINGS)).load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(train(parts, second, range(2, 4)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("unscaled_first", [False, True])
def test_a_step_that_overflowed_leaves_no_trace(unscaled_first):
    plain, scaled = network(), network()
    expected = train(plain, Muon(plain.parameters(), **SETTINGS), [1, 3])
    optimizer, scaler = Muon(scaled.parameters(), **SETTINGS), torch.amp.GradScaler("cpu")
    for seed in range(4):
        optimizer.zero_grad()
        scaler.scale(loss(scaled, seed) * (1 if seed % 2 else torch.inf)).backward()
        if unscaled_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(scaled.state_dict(), expected)


@pytest.mark.slow
def test_a_quick_run_with_it_is_the_same_on_two_ranks_and_after_a_stop_and_can_be_packed(tmp_path):
    data = phantoms.write_decathlon(tmp_path / "data", cases=5, shape=(48, 48, 48))
    flags = {"quick": True, "epochs": 2, "steps_per_epoch": 3, "patch_size": "16,16,16", "precision": "fp32"}
    reference = harness.start("train", data, tmp_path / "one", **flags).succeed().folder
    states = torch.load(reference / "checkpoints/step_000000006.pt", weights_only=True)["optimizer"]["state"]
    assert {"exp_avg_sq" in state for state in states.values()} == {True, False}  # only AdamW's share has it
    shared = harness.start("train", data, tmp_path / "two", ranks=2, **flags).succeed().folder
    assert harness.losses(shared) == pytest.approx(harness.losses(reference), abs=1e-3)

    run, stop = tmp_path / "run", harness.mishap("SIGUSR1", 2, tmp_path)
    assert harness.start("train", data, run, overlay=stop, **flags).wait().codes == [75]
    harness.start("train", data, run, overlay=stop, **flags).succeed()
    harness.assert_same_run(run, reference)

    harness.command("pack", run, "--output", tmp_path / "model.zip").succeed()
    harness.command("verify", tmp_path / "model.zip").succeed()
    image = next(data.glob("imagesTr/[!.]*"))
    ours, packed = (Predictor.load(model).probabilities(image).get_fdata() for model in (run, tmp_path / "model.zip"))
    assert (ours == packed).all()
