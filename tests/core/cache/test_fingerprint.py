"""What a cache key must notice, and what it must not."""

import functools
import importlib
import inspect
import operator
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.bundle import ConfigParser

import harness
from rankwise.core.cache.fingerprint import NoFingerprint, of_transforms

# For the arguments that have no default.
ARGUMENTS = {
    **dict.fromkeys(("spatial_size", "roi_size", "patch_size", "grid"), (4, 4, 4)),
    **dict.fromkeys(("k", "repeats", "spatial_border", "radius", "times", "num_classes", "a_max", "upper"), 2),
    **dict.fromkeys(("a_min", "b_min", "b_max", "lower", "angle", "zoom", "offset", "factor", "gamma"), 1.0),
    **dict.fromkeys(("source_key", "key_dst", "name", "label_key"), "label"),
    **dict.fromkeys(("select_labels", "applied_labels", "orig_labels", "target_labels", "indices"), (1, 2)),
    **{"keys": "image", "pixdim": (1, 1, 2), "threshold": 0.5, "func": np.abs, "roi_scale": 0.5},
}


def ordinary_transforms():
    """Every deterministic dictionary transform of MONAI's that can be built from `ARGUMENTS`."""
    built = {"Compose": T.Compose([T.LoadImaged("image", reader="NibabelReader"), T.Compose([T.Flipd("image")])])}
    built["Orientationd"] = T.Orientationd("image", "RAS", labels=None)
    for name, kind in sorted(vars(T).items()):
        if name.endswith("d") and inspect.isclass(kind) and not issubclass(kind, T.RandomizableTrait):
            needed = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
            try:
                built[name] = kind(**{key: ARGUMENTS[key] for key in needed if key in ARGUMENTS})
            except (TypeError, ValueError, ImportError, NotImplementedError, RuntimeError):
                continue
    return built


def print_fingerprints():
    print({name: of_transforms(transform) for name, transform in ordinary_transforms().items()})


def test_monais_transforms_have_the_same_fingerprints_in_a_new_process(capsys):
    assert {"LoadImaged", "Spacingd", "Orientationd", "CropForegroundd", "Lambdad"} < ordinary_transforms().keys()
    print_fingerprints()
    script = "from core.cache import test_fingerprint; test_fingerprint.print_fingerprints()"
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    other = subprocess.run([sys.executable, "-c", script], cwd=harness.TESTS, env=environment, capture_output=True)
    assert other.stdout.decode() == capsys.readouterr().out, other.stderr


def test_use_does_not_change_a_fingerprint(dataset):
    steps = [T.LoadImaged("image", ensure_channel_first=True), T.Orientationd("image", "LPS", labels=None)]
    steps += [T.Spacingd("image", 2), T.CropForegroundd("image", "image"), T.NormalizeIntensityd("image")]
    before = of_transforms(steps)
    T.Compose(steps)({"image": dataset / "imagesTr" / "case_000.nii.gz"})
    assert of_transforms(steps) == before


def closure(limit):
    return lambda x: x > limit


@pytest.mark.parametrize(
    "make",
    [
        closure,
        lambda n: [lambda x: x + 1, lambda x: x - 1][n],
        lambda n: [lambda x: x * 2, lambda x: x * 3][n],
        lambda n: [lambda x: np.sin(x), lambda x: np.cos(x)][n],
        lambda n: [torch.sin, torch.cos][n],
        lambda n: [torch.Tensor.float, torch.Tensor.half][n],
        lambda n: lambda x, limit=n: x > limit,
        lambda n: functools.partial(np.clip, a_min=n, a_max=9),
        lambda n: closure(np.arange(5000) * (np.arange(5000) != 2500 * n)),
        lambda n: closure(torch.tensor(2**60 + n)),
        lambda n: operator.itemgetter(n),
        lambda n: torch.nn.Threshold(n, 0),
        lambda n: T.Spacingd("image", 1, mode=["nearest", "bilinear"][n]),
        lambda n: T.Compose([T.Flipd("image", n)]),
        lambda n: ConfigParser({"limit": n, "f": "$lambda x: x > @limit"}).get_parsed_content("f"),
    ],
)
def test_what_behaves_differently_has_another_fingerprint(make):
    first, again, other = (of_transforms(T.Lambdad("image", make(n))) for n in (0, 0, 1))
    assert first == again != other


def test_a_configs_lambda_ignores_the_rest_of_the_config():
    def fingerprint(epochs):
        parser = ConfigParser({"epochs": epochs, "limit": 1, "f": "$lambda x: x > @limit"})
        parser.get_parsed_content("epochs")
        return of_transforms(parser.get_parsed_content("f"))

    assert fingerprint(1) == fingerprint(2)


SOURCES = {
    "main.py": """
import own.direct
from own.base import Base
from own.named import helper
SCALE = 10
class Step(Base):
    def __call__(self, x):
        from own.late import later
        return own.direct.shift(helper(later(self.inherited(x)))) * SCALE + 20
""",
    "base.py": "class Base:\n    def inherited(self, x):\n        return x + 30\n",
    "named.py": "def helper(x):\n    return x + 40\n",
    "direct.py": "from own.deep import deep\ndef shift(x):\n    return deep(x) + 50\n",
    "late.py": "def later(x):\n    return x + 60\n",
    "deep.py": "def deep(x):\n    return x + 70\n",
    "__init__.py": "",
}


@pytest.mark.parametrize("constant", ["10", "20", "30", "40", "50", "60", "70"])
def test_an_edit_anywhere_in_a_users_code_is_noticed(constant, tmp_path, monkeypatch):
    def fingerprint(folder, replacement):
        (tmp_path / folder / "own").mkdir(parents=True)
        for name, source in SOURCES.items():
            (tmp_path / folder / "own" / name).write_text(source.replace(constant, replacement))
        monkeypatch.syspath_prepend(tmp_path / folder)
        try:
            return of_transforms(importlib.import_module("own.main").Step())
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "own"]:
                del sys.modules[name]

    assert fingerprint("first", constant) == fingerprint("moved", constant) != fingerprint("edited", "99")


@pytest.mark.parametrize("hidden", [threading.Lock(), random.Random(), np.random.default_rng(), iter([1])])
def test_hidden_state_has_no_fingerprint(hidden):
    with pytest.raises(NoFingerprint):
        of_transforms(T.Lambdad("image", closure(hidden)))
