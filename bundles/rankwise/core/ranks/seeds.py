"""Seeds that depend on what is being drawn, never on who draws it."""

import random
from typing import Any

import numpy as np
import torch


def derive(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def set_seeds(seed: int) -> None:
    """Seed the global generators. MONAI's `set_determinism` would also turn cuDNN's autotuner off."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def generator_states(*further: np.random.RandomState) -> tuple[Any, ...]:
    """Of the global generators, and of `further` ones. They differ after any draw."""
    numpy: list[Any] = [np.random.get_state(), *(source.get_state() for source in further)]
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return random.getstate(), [(one[1].tobytes(), one[2:]) for one in numpy], [one.numpy().tobytes() for one in states]
