"""`GpuInstanceNorm3d` computes what the stock layer does."""

import copy

import pytest
import torch
from torch import nn

import card
from rankwise.extras.kernels.gpu_norm import GpuInstanceNorm3d
from rankwise.segmentation.networks.tuned import use_gpu_kernels

ON_A_CARD = [pytest.mark.cuda, card.needed]


@pytest.mark.parametrize("device", ["cpu", pytest.param(card.DEVICE, marks=ON_A_CARD, id="card")])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_outputs_and_gradients_are_the_stock_layers(device, dtype, error, affine, traced):
    torch.manual_seed(0)
    torch.compiler.reset()
    stock = nn.InstanceNorm3d(6, affine=affine).to(device)
    for weight in stock.parameters():
        nn.init.normal_(weight)
    use_gpu_kernels(ours := copy.deepcopy(stock), torch.device("cuda"), channels_last=True)
    scales = torch.rand(3, 6, 1, 1, 1) * 5 + 0.1
    image, upstream = ((torch.randn(3, 6, 9, 8, 7) * scales + scales.flip(0)).to(device, dtype) for _ in range(2))
    upstream, results = upstream.contiguous(memory_format=torch.channels_last_3d), []  # as a convolution gives it
    for layer, x in (
        (stock.double(), image.double()),
        (torch.compile(ours, backend="eager") if traced else ours, image),
    ):
        output = layer(x.requires_grad_())
        results.append([output, *torch.autograd.grad(output, [x, *layer.parameters()], upstream.to(x))])
    assert output.dtype == dtype and output.is_contiguous(memory_format=torch.channels_last_3d)
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < error * expected.norm()


def test_it_comes_and_goes_with_the_layout_and_not_on_a_cpu():
    network = nn.Sequential(nn.Conv3d(2, 2, 3), nn.InstanceNorm3d(2, affine=True))
    names = list(network.state_dict())
    for channels_last, device, is_ours in ((True, "cpu", False), (True, "cuda", True), (False, "cuda", False)):
        use_gpu_kernels(network, torch.device(device), channels_last)
        assert isinstance(network[1], GpuInstanceNorm3d) == is_ours and list(network.state_dict()) == names
