"""Our Swin UNETR against MONAI's."""

import copy

import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from monai.networks.nets import swin_unetr as stock

import card
from meta_device import META, Meter
from rankwise.errors import UserError
from rankwise.segmentation.networks import swin, window_attention
from rankwise.segmentation.networks.swin import SwinUNETR

SMALL = (1, 1, 32, 64, 32)


def results(network, x):
    """The output, then the gradients of the input and of every parameter."""
    x = x.clone().requires_grad_()
    output = network(x)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output.detach(), *torch.autograd.grad(output, [x, *network.parameters()], direction)]


def stages(**options):
    """A stock stage and ours. The weights are large enough for position biases and padding to matter."""
    torch.manual_seed(0)
    encoder = stock.SwinTransformer(1, 6, (7, 7, 7), (2, 2, 2), depths=(2,), num_heads=(2,), **options)
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    theirs = copy.deepcopy(encoder.layers1[0])
    swin.upgrade_encoder(encoder, legacy_merging=False)
    return theirs, encoder.layers1[0]


@pytest.fixture(params=["by_cell", "fused", "fused_in_parts"])
def either_path(request, monkeypatch):
    if request.param != "by_cell":
        monkeypatch.setattr(swin, "attend_by_cell", window_attention.attend_fused)
    if request.param == "fused_in_parts":
        monkeypatch.setattr(window_attention, "FUSED_SCORES", 2**18)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return SwinUNETR(1, 3, feature_size=12)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("size", [(8, 9, 12), (14, 7, 10), (4, 16, 4), (2, 3, 20), (6, 6, 6), (1, 2, 1)])
def test_attention_and_gradients_equal_stock(size):
    theirs, ours = stages()
    x = torch.randn(2, 6, *size, dtype=torch.float64)
    torch.testing.assert_close(results(ours.double(), x), results(theirs.double(), x), atol=1e-9, rtol=1e-9)


def test_attention_without_a_projection_bias():
    theirs, ours = stages(qkv_bias=False)
    x = torch.randn(1, 6, 8, 4, 9, dtype=torch.float64)
    torch.testing.assert_close(results(ours.double(), x), results(theirs.double(), x))


def test_network_has_stock_weights_logits_and_gradients(network):
    torch.manual_seed(0)
    theirs = stock.SwinUNETR(1, 3, feature_size=12)
    assert list(network.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(network.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    x = torch.randn(SMALL)
    (logits, *gradients), (stock_logits, *stock_gradients) = results(network, x), results(theirs, x)
    torch.testing.assert_close(logits, stock_logits, atol=1e-4, rtol=0)
    # Rounding can flip a leaky ReLU, so fp32 gradients agree only roughly. The next test is the strict one.
    actual, expected = (torch.cat([part.flatten() for part in parts]) for parts in (gradients, stock_gradients))
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_network_gradients_equal_stock_in_double_precision(network):
    theirs, x = stock.SwinUNETR(1, 3, feature_size=12).double(), torch.randn(SMALL, dtype=torch.float64)
    theirs.load_state_dict(network.state_dict())
    torch.testing.assert_close(results(copy.deepcopy(network).double(), x), results(theirs, x))


def test_copies_and_checkpointing_repeat_bit_for_bit(network):
    x = torch.randn(SMALL)
    other = copy.deepcopy(network)
    calls = []
    for module in other.modules():
        if isinstance(module, stock.SwinTransformerBlock):
            module.use_checkpoint = True
            module.norm1.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(results(other, x), results(network, x), atol=0, rtol=0)
    assert len(calls) == 2 * 8


def test_the_lean_pass_of_large_batches_changes_nothing(network, monkeypatch):
    x = torch.randn(SMALL)
    expected = results(network, x)
    monkeypatch.setattr(swin, "LEAN_VOXELS", 1)
    actual = results(network, x)
    torch.testing.assert_close(actual[0], expected[0], atol=0, rtol=0)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


def test_metadata_passes_through():
    _, ours = stages()
    x = torch.randn(2, 6, 8, 4, 4)
    output = ours(list_data_collate([MetaTensor(image, meta={"case": 7}) for image in x]))
    assert torch.equal(output.as_tensor(), ours(x))
    assert output.meta["case"].tolist() == [7, 7]


def test_training_can_follow_inference_mode():
    _, ours = stages()
    x = torch.randn(1, 6, 9, 3, 5)
    with torch.inference_mode():
        expected = ours(x)
    assert torch.equal(results(ours, x)[0], expected)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_near_full_precision(dtype):
    theirs, ours = stages()
    x = torch.randn(1, 6, 8, 4, 9)
    with torch.autocast("cpu", dtype):
        actual = results(ours, x)
    for got, expected in zip(actual, results(theirs, x), strict=True):
        assert (got - expected).norm() < 0.1 * expected.norm()


def test_attention_dropout_applies_only_in_training():
    theirs, ours = stages(attn_drop_rate=0.5)
    x = torch.randn(1, 6, 8, 4, 4)
    assert not torch.equal(ours(x), ours(x))
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x), atol=1e-4, rtol=0)


def test_no_score_per_pair_is_kept_for_the_backward_pass():
    def saved(stage):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            stage(torch.randn(2, 6, 16, 16, 16))
        return sum(sizes)

    theirs, ours = stages()
    assert saved(ours) < 0.2 * saved(theirs)


def test_the_bias_gradient_is_never_built_for_all_windows():
    encoder = stock.SwinTransformer(4, 48, (7, 7, 7), (2, 2, 2), depths=(2,), num_heads=(3,))
    swin.upgrade_encoder(encoder, legacy_merging=False)
    stage, x = encoder.layers1[0].to(META), torch.empty(1, 48, 64, 64, 64, device=META)  # of a 128-voxel patch
    with Meter() as meter:
        stage(x).sum().backward()
    assert not meter.waits and not meter.blocking_copies
    assert stage.blocks[0].attn.relative_position_bias_table.grad is not None
    assert meter.largest_bytes / 4 < 0.2 * 1000 * 3 * 343**2  # windows, heads and pairs


@pytest.mark.parametrize("use_checkpoint", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiling_keeps_the_fused_path_and_its_gradients(use_checkpoint, monkeypatch):
    monkeypatch.setattr(swin, "attend_by_cell", window_attention.attend_fused)
    monkeypatch.setattr(window_attention, "FUSED_SCORES", 2**13)
    theirs, ours = stages(use_checkpoint=use_checkpoint)
    x, code = torch.randn(1, 6, 8, 2, 4, dtype=torch.float64), []

    def backend(graph, inputs):
        code.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    expected = results(theirs.double(), x)
    torch.testing.assert_close(results(ours.double(), x), expected)
    torch.testing.assert_close(results(torch.compile(ours, backend=backend, fullgraph=True), x), expected)
    assert code[0].count("torch._C._nn.scaled_dot_product_attention(") == 2 * 2  # blocks and parts


def test_an_export_has_monais_operators_and_values():
    theirs, ours = stages()
    x = torch.randn(1, 6, 8, 2, 4)
    exported = torch.export.export(ours.eval(), (x,))
    assert "softmax" in str(exported.graph) and "rankwise" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), theirs.eval()(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_trace_can_be_saved(tmp_path):
    network = SwinUNETR(1, 2, feature_size=12, legacy_merging=True).eval()
    with torch.no_grad():
        torch.jit.trace(network, torch.randn(SMALL), check_trace=False).save(tmp_path / "model.ts")
        x = torch.randn(SMALL)
        torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts")(x), network(x), atol=1e-4, rtol=0)


def test_legacy_merging_never_sees_two_neighbours(network):
    x = torch.randn(1, 2, 2, 2, 12)
    changed = x.clone()
    changed[0, 1, 1, 0] = changed[0, 0, 1, 1] = 5
    legacy = SwinUNETR(1, 3, feature_size=12, legacy_merging=True).swinViT.layers1[0].downsample
    current = network.swinViT.layers1[0].downsample
    assert torch.equal(legacy(x), legacy(changed))
    assert not torch.equal(current(x), current(changed))


@pytest.mark.parametrize(
    ("patch", "advice"),
    [
        ((96, 100, 96), "[96, 96, 96] or [96, 128, 96]"),
        ((32, 32, 32), "[64, 32, 32]"),
        ((40, 56, 40), "[32, 64, 32] or [64, 64, 64]"),
        ((0, 64, 64), "[32, 64, 64]"),
        ((64, 64), "3 sides"),
    ],
)
def test_bad_patch_size_gets_advice(network, patch, advice):
    network.check_patch_size((32, 64, 32))
    with pytest.raises(UserError, match="patch_size") as error:
        network.check_patch_size(patch)
    assert advice in str(error.value)


def test_bad_feature_size_is_named():
    with pytest.raises(UserError, match="feature_size"):
        SwinUNETR(1, 2, feature_size=16)


@pytest.mark.cuda
@card.needed
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scores", [2**26, 2**20])
def test_cuda_agrees_with_stock(dtype, scores, monkeypatch):
    monkeypatch.setattr(swin, "attend_by_cell", window_attention.attend_fused)  # for a rehearsal
    monkeypatch.setattr(window_attention, "FUSED_SCORES", scores)
    theirs, ours = stages()
    x = torch.randn(2, 6, 8, 9, 16, device=card.DEVICE)
    with torch.autocast(card.DEVICE, dtype, enabled=dtype != torch.float32):
        actual = results(ours.to(card.DEVICE), x)
    for got, expected in zip(actual, results(theirs.to(card.DEVICE), x), strict=True):
        assert (got - expected).norm() < (1e-3 if dtype == torch.float32 else 0.1) * expected.norm()
