"""Networks with several outputs."""

import pytest
import torch
from monai.networks.nets import BasicUNetPlusPlus
from torch import nn

from rankwise import DiceCELoss, UserError
from rankwise.segmentation.networks.heads import heads_of
from rankwise.segmentation.training.supervision import DeepSupervision
from rankwise_tools.sharing.export import _Logits

torch.manual_seed(0)
FULL, OTHER, HALF, QUARTER = (torch.randn(2, 3, size, size, size) for size in (8, 8, 4, 2))
TARGET = torch.randint(3, (2, 1, 8, 8, 8))


def weighted(heads, target):
    steps = [target.shape[-1] // head.shape[-1] for head in heads]
    losses = [
        DiceCELoss()(h, target[..., s // 2 :: s, s // 2 :: s, s // 2 :: s]) for h, s in zip(heads, steps, strict=True)
    ]
    return sum(loss / 2**level for level, loss in enumerate(losses)) / (2 - 2 ** (1 - len(heads)))


@pytest.mark.parametrize("output", [[FULL, HALF, QUARTER], (QUARTER, HALF, FULL), [HALF, None, FULL, QUARTER]])
def test_the_finest_output_weighs_most_wherever_it_stands(output):
    torch.testing.assert_close(DeepSupervision(DiceCELoss())(output, TARGET), weighted([FULL, HALF, QUARTER], TARGET))
    assert heads_of(nn.Identity(), output, final_only=True)[0] is FULL


@pytest.mark.filterwarnings("ignore")  # the tracer's
def test_unet_plus_plus_trains_and_exports_its_last_output():
    network = BasicUNetPlusPlus(3, 1, 3, (2,) * 6, deep_supervision=True).eval()
    image, target = torch.randn(1, 1, 32, 16, 16), torch.randint(3, (1, 1, 32, 16, 16))
    output = network(image)
    torch.testing.assert_close(
        DeepSupervision(DiceCELoss(), network=network)(output, target), weighted(output[::-1], target)
    )
    torch.testing.assert_close(torch.jit.trace(_Logits(network), image, check_trace=False)(image), output[-1])


def test_outputs_of_one_size_need_the_network_to_name_the_final_one():
    network = nn.Identity()
    with pytest.raises(UserError, match="final_output"):
        heads_of(network, [OTHER, FULL], final_only=True)
    network.final_output = 1
    assert heads_of(network, [OTHER, FULL, HALF])[0] is FULL


@pytest.mark.parametrize("output", [{"out": FULL}, (FULL, torch.ones(())), (FULL, HALF[:, :2])])
def test_training_refuses_outputs_that_are_no_logits(output):
    with pytest.raises(UserError, match="Wrap it in a module"):
        DeepSupervision(DiceCELoss())(output, TARGET)


def test_prediction_passes_over_outputs_that_are_no_volumes():
    assert heads_of(None, (torch.ones(2, 5), FULL), final_only=True)[0] is FULL
