"""An accelerated network against the plain one."""

import copy
import functools

import pytest
import torch
from monai.data import MetaTensor
from monai.networks import blocks, nets
from torch import distributed, nn

from rankwise import NnUNet, StridedDynUNet
from rankwise.extras.kernels.accelerate import accelerate
from rankwise.extras.kernels.instance_norm import ChannelsLastInstanceNorm3d

CPU = torch.device("cpu")


def dynunet(**options):
    return nets.DynUNet(3, 2, 3, [3, 3, 3], [1, 2, 2], [2, 2], filters=[8, 16, 16], **options)


def in_slices(axis):
    kernel, stride = ([1 if own == axis else side for own in range(3)] for side in (3, 2))
    return NnUNet(2, 3, [kernel] * 2, [[1] * 3, stride], [8, 8], slice_axis=axis)


class Viewing(nn.Module):
    """A user's network, which needs every activation to be contiguous."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Conv3d(2, 8, 3, padding=1),
                nn.InstanceNorm3d(8),
                blocks.UnetResBlock(3, 8, 8, 3, 1, "instance"),
                nn.Conv3d(8, 8, 3, padding=1),
                nn.Conv3d(8, 8, 3, padding=1, padding_mode="reflect"),
                nn.Conv3d(8, 8, 3, padding=1, groups=2),
                nn.ConvTranspose3d(8, 4, 2, 2),
                nn.Conv3d(4, 3, 1),
            ]
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x = x.view(len(x), -1).view(x.shape)
        return x


NETWORKS = {
    "dynunet": dynunet,
    "residual, deeply supervised": lambda: dynunet(res_block=True, deep_supervision=True, deep_supr_output="list"),
    "anisotropic": lambda: nets.DynUNet(
        3, 2, 3, [[1, 3, 3], 3, 3], [1, [1, 2, 2], 2], [[1, 2, 2], 2], filters=[8, 8, 8], trans_bias=True
    ),
    "strided": lambda: StridedDynUNet(3, 2, 3, [3] * 3, [[1, 2, 2], 2, 2], [2, 2], filters=[8] * 3, res_block=True),
    "segresnet": lambda: nets.SegResNet(in_channels=2, blocks_down=(1, 1), blocks_up=(1,)),
    "unet": lambda: nets.UNet(3, 2, 3, (8, 8, 8), (2, 2), num_res_units=1),
    "viewing": Viewing,
    "residual encoder": lambda: NnUNet(
        2, 3, [[3] * 3] * 3, [[1] * 3, [2] * 3, [2] * 3], [8] * 3, residual=True, heads=2
    ),
    "mednext": lambda: nets.MedNeXt(3, 4, 2, 3, 2, 2, 2, 3, True, True, (1, 1), 1, (1, 1)),
    **{f"slices across {axis}": functools.partial(in_slices, axis) for axis in range(3)},
}


def pair(build):
    torch.manual_seed(0)
    plain = build()
    with torch.no_grad():
        for parameter in plain.parameters():  # so that norms are not the identity
            parameter.add_(0.05 * torch.randn_like(parameter))
    fast = copy.deepcopy(plain)
    accelerate(fast, CPU)
    return plain, fast


def step(network, x):
    """The outputs and all gradients, each as one vector."""
    network.zero_grad()
    x = x.clone().requires_grad_()
    outputs = network(x)
    logits = torch.cat(
        [output.view(-1) for output in (outputs if isinstance(outputs, list | tuple) else [outputs])]
    ).float()
    logits.sin().mean().backward()
    return logits.detach(), x.grad, torch.cat([parameter.grad.view(-1) for parameter in network.parameters()])


def assert_agree(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", NETWORKS)
def test_results_match_the_plain_network(name, batch):
    plain, fast = pair(NETWORKS[name])
    twin = copy.deepcopy(fast)
    x = torch.randn(batch, 2, 12, 8, 16)
    actual, expected = step(fast, x), step(plain, x)
    assert_agree(actual[:1], expected[:1], 2e-5)
    assert_agree(actual, expected, 1e-2)  # rounding may flip an activation across its kink
    assert_agree(step(twin, x), actual, 0)


@pytest.mark.parametrize("depth", [8, 9, 10, 11, 12])
def test_each_kernel_is_exact_at_any_depth(depth):
    def build():
        smooth = blocks.UnetUpBlock(3, 4, 8, 3, 1, (1, 2, 2), ("instance", {"affine": True}), "gelu", trans_bias=True)
        first = nn.Conv3d(2, 8, 3, padding=1)
        down = nn.Conv3d(8, 4, 3, (1, 2, 2), padding=1)
        return Skipping(first, down, smooth, nn.Conv3d(8, 8, 3, padding=1), nn.Conv3d(8, 3, 1))

    class Skipping(nn.Sequential):
        def forward(self, x):
            skip = self[0](x)
            return self[4](self[3](self[2](self[1](skip), skip)))

    plain, fast = pair(build)
    x = torch.randn(2, 2, depth, 10, 14) + 3
    assert_agree(step(fast, x), step(plain.double(), x.double()), 5e-5)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("stride", [1, 2, (1, 2, 2), (2, 1, 3)])
@pytest.mark.parametrize("shape", [(3, 4, 5), (7, 9, 11), (12, 10, 9), (23, 8, 8), (13, 45, 46)])
def test_every_form_of_convolution_is_exact_with_and_without_gradients(shape, stride, batch):
    for inputs, outputs, kernel in [(1, 8, 3), (4, 16, 3), (8, 8, 3), (16, 12, 3), (8, 3, 1), (3, 8, 1)]:
        plain, fast = pair(functools.partial(nn.Conv3d, inputs, outputs, kernel, stride, kernel // 2))
        x = torch.randn(batch, inputs, *shape) + 1
        expected = step(plain.double(), x.double())
        assert_agree(step(fast, x), expected, 2e-5)
        with torch.no_grad():
            assert_agree([fast(x).view(-1)], expected[:1], 5e-6)


@pytest.mark.parametrize("kernel", [3, 5])
def test_mednexts_kernels_are_exact_with_and_without_gradients(kernel):
    plain, fast = pair(lambda: nets.MedNeXt(3, 4, 2, 3, 2, 2, 2, kernel, False, True, (1,), 1, (1,)))
    assert not {nn.Conv3d, nn.ConvTranspose3d, nn.GroupNorm} & {type(layer) for layer in fast.modules()}
    x = torch.randn(2, 2, 6, 8, 10)
    expected = step(plain.double(), x.double())
    assert_agree(step(fast, x), expected, 5e-5)
    with torch.no_grad():
        assert_agree([fast(x).view(-1)], expected[:1], 5e-6)
    with torch.autocast("cpu"):
        assert_agree(step(fast, x)[:1], expected[:1], 0.05)


@pytest.mark.parametrize("shape", [(1, 1, 7), (1, 2, 1), (5, 6, 7), (128, 128, 4)])
def test_instance_norm_is_exact_far_from_zero(shape):
    plain, _ = pair(lambda: nn.InstanceNorm3d(3, affine=True))
    fast = ChannelsLastInstanceNorm3d(3, affine=True)
    fast.load_state_dict(plain.state_dict())
    fast.register_forward_hook(lambda module, inputs, output: output.contiguous())
    x = torch.randn(2, 3, *shape) + 30 * torch.randn(2, 3, 1, 1, 1)
    actual, expected = step(fast, x), step(plain.double(), x.double())
    assert_agree(actual[::2], expected[::2], 1e-4)
    assert (actual[1] - expected[1]).norm() <= 1e-3 * expected[1].norm() + 1e-5


def test_instance_norm_in_bf16_rounds_only_its_results():
    x = (torch.randn(2, 3, 20, 24, 16) + 20 * torch.randn(2, 3, 1, 1, 1)).bfloat16()
    grad, results = (torch.randn(x.shape) + 3).bfloat16(), []
    for norm, kind in ((ChannelsLastInstanceNorm3d(3), torch.bfloat16), (nn.InstanceNorm3d(3), torch.float64)):
        y = norm(own := x.to(kind).detach().requires_grad_())
        results.append([y.detach(), *torch.autograd.grad(y, own, grad.to(kind))])
    assert {part.dtype for part in results[0]} == {torch.bfloat16}
    assert_agree(results[0][:1], results[1][:1], 0.003)
    assert_agree(*results, 0.01)


@pytest.mark.parametrize("value", [0.3, 1.1, -2.7])
def test_instance_norm_of_a_large_flat_window_is_zero(value):
    assert ChannelsLastInstanceNorm3d(3)(torch.full((1, 3, 128, 128, 16), value)).abs().max() < 2e-3


def test_swin_unetr_matches():
    plain, fast = pair(lambda: nets.SwinUNETR(1, 2, feature_size=12, depths=(1, 1, 1, 1), window_size=2))
    x = torch.randn(1, 1, 32, 32, 64)
    with torch.no_grad():
        assert_agree(fast(x), plain(x), 1e-4)


def test_parameters_and_keys_are_kept_and_a_second_call_changes_nothing():
    network = dynunet()
    keys, parameters = list(network.state_dict()), [(id(p), p.stride()) for p in network.parameters()]
    accelerate(network, CPU)
    accelerate(network, CPU)
    assert type(network.input_block.conv1.conv) is not nn.Conv3d
    assert len(network._forward_hooks) == 1
    assert list(network.state_dict()) == keys
    assert [(id(p), p.stride()) for p in network.parameters()] == parameters


def test_a_users_layer_inside_a_known_network_gets_contiguous_input():
    def build():
        network = dynunet()
        network.output_block = Viewing()
        network.output_block.layers = nn.ModuleList([nn.Identity()])
        return network

    plain, fast = pair(build)
    x = torch.randn(1, 2, 12, 8, 16)
    assert_agree(fast(x), plain(x), 2e-5)


@pytest.mark.parametrize(("activation", "tolerance"), [("gelu", 0.04), ("leakyrelu", 0.2)])
def test_autocast(activation, tolerance):
    """The reference is fp32, since stock bf16 gradients are sometimes garbage. A kink magnifies bf16's rounding."""
    plain, fast = pair(lambda: dynunet(act_name=activation))
    x = torch.randn(1, 2, 8, 8, 8)
    expected = step(plain, x)
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16
        actual = step(fast, x)
    assert_agree(actual[:1], expected[:1], 0.02)
    assert_agree(actual[2:], expected[2:], tolerance)


@pytest.mark.parametrize(("shape", "stride"), [((2, 2, 4), 1), ((2, 4, 4), 1), ((5, 2, 1), 2), ((7, 1, 2), 2)])
def test_bf16_gradients_are_right_on_a_map_narrower_than_the_kernel(shape, stride):
    plain, fast = pair(lambda: nn.Conv3d(32, 32, 3, stride, padding=1))
    x = torch.randn(2, 32, *shape)
    with torch.autocast("cpu"):
        y = fast(x)
    assert y.dtype == torch.bfloat16
    for output in (y, plain(x)):
        output.float().square().sum().backward()
    assert (fast.weight.grad - plain.weight.grad).norm() < 0.02 * plain.weight.grad.norm()


def test_metadata_passes_through():
    plain, fast = pair(dynunet)
    x = MetaTensor(torch.randn(1, 2, 8, 8, 8))
    assert isinstance(fast(x), MetaTensor)
    assert_agree(fast(x), plain(x), 2e-5)


def test_compiles_to_one_graph():
    plain, fast = pair(dynunet)
    x = torch.randn(1, 2, 12, 8, 16)
    assert_agree(torch.compile(fast, backend="eager", fullgraph=True)(x), plain(x), 2e-5)


def test_under_ddp():
    _, fast = pair(dynunet)
    x = torch.randn(1, 2, 12, 8, 16)
    expected = step(fast, x)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(fast, gradient_as_bucket_view=True)
        for _ in range(2):
            assert_agree(step(wrapped, x), expected, 0)
    finally:
        distributed.destroy_process_group()
