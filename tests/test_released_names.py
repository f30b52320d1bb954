"""Programs written against commit 37923a1 still find its names, and can call them as they did."""

import importlib
import inspect
import json

import pytest
import torch

import rankwise
from released.runs import HERE

API = json.loads((HERE / "api.json").read_text())


@pytest.mark.parametrize("name", API["exports"])
def test_an_export_takes_its_released_arguments(name):
    assert name in rankwise.__all__
    value, released = getattr(rankwise, name), API["exports"][name]
    if name == "UserError":
        assert issubclass(value, Exception)
        return
    signature = inspect.signature(value)
    named = {parameter: default for parameter, kind, default in released if not kind.startswith("VAR_")}
    positional = [parameter for parameter, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
    signature.bind(**named)
    signature.bind(**{parameter: None for parameter, default in named.items() if default is None})
    assert signature.bind_partial(*positional).arguments == {parameter: parameter for parameter in positional}
    defaults = {parameter: default for parameter, default in named.items() if default is not None}
    assert {parameter: repr(signature.parameters[parameter].default) for parameter in defaults} == defaults
    kinds = {parameter.kind.name for parameter in signature.parameters.values()}
    assert {kind for _, kind, _ in released if kind.startswith("VAR_")} <= kinds


@pytest.mark.parametrize("path", API["modules"])
def test_a_released_module_has_its_functions_and_classes(path):
    module = importlib.import_module(path)
    assert [name for name in API["modules"][path] if not callable(getattr(module, name, None))] == []


@pytest.mark.parametrize("name", ["RandNoised", "RandBlurd", "RandBrightnessd", "RandScaled", "RandGammad"])
def test_a_subclass_of_an_intensity_transform_keeps_its_hooks(name):
    class Negated(getattr(rankwise, name)):
        def change(self, channel):
            super().change(channel)
            channel.neg_()

    image = torch.rand(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))
    plain, own = (
        kind(1, [0.5, 1.5]).set_random_state(1)({"image": image.clone()})["image"]
        for kind in (Negated.__base__, Negated)
    )
    torch.testing.assert_close(own, -plain)
    assert not torch.equal(plain, image)
