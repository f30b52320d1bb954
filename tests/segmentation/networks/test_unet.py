import numpy as np
import pytest
import torch

import record_nnunet_networks as recorded
from rankwise import NnUNet
from rankwise.errors import UserError


def small(slice_axis=None, **changes):
    kernels, strides = recorded.KERNELS, recorded.STRIDES
    if slice_axis is not None:
        kernels, strides = ([np.insert(s[1:], slice_axis, 1).tolist() for s in part] for part in (kernels, strides))
    sizes = {"filters": recorded.FILTERS, "blocks": recorded.BLOCKS, "decoder_convs": recorded.DECODER_CONVS}
    return NnUNet(2, 3, kernels, strides, **{**sizes, "heads": 2, "slice_axis": slice_axis, **changes})


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("slice_axis", [None, 0, 1, 2])
def test_nnunets_weights_give_nnunets_logits(residual, slice_axis):
    prefix = f"{residual} {3 if slice_axis is None else 2}/"
    with np.load(recorded.FILE) as file:
        theirs = {key.removeprefix(prefix): torch.from_numpy(file[key]) for key in file if key.startswith(prefix)}
    image, *expected = (theirs.pop(key) for key in ("image", "fine", "coarse"))
    if slice_axis is not None:  # their batch of slices is one volume of ours
        image, *expected = (slices.movedim(0, slice_axis + 1)[None] for slices in (image, *expected))
        theirs = {key: x.unsqueeze(slice_axis + 2) if x.ndim == 4 else x for key, x in theirs.items()}
    network = small(slice_axis, residual=residual)
    network.load_state_dict(theirs)
    torch.testing.assert_close(network(image), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.eval()(image), expected[0], atol=1e-4, rtol=1e-4)


def test_every_parameter_has_a_gradient_whatever_the_heads():
    network = small(residual=True, heads=1)
    network(torch.randn(1, 2, 4, 8, 8)).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize("slice_axis", [None, 2])
def test_it_can_be_scripted(slice_axis):
    network, image = small(slice_axis, residual=True).eval(), torch.randn(2, 2, 4, 8, 8)
    torch.testing.assert_close(torch.jit.script(network)(image), network(image))


def test_a_patch_that_does_not_fit_is_refused_with_one_that_does():
    small(2).check_patch_size([8, 4, 1])
    with pytest.raises(UserError, match=r"multiples of \[4, 4, 1\].*Use 8,8,1"):
        small(2).check_patch_size([4, 4, 1])
    with pytest.raises(UserError, match="Use 4,12,8"):
        small().check_patch_size([4, 10, 8])
