"""The one question that a user's own code may have about the job."""

from dataclasses import asdict, dataclass

import torch

from rankwise.core.ranks import resources, world


@dataclass(frozen=True)
class Place(world.World):
    device: torch.device | None = None


def whoami() -> Place:
    """This process's `rank`, `size`, `local_rank`, `local_size` and `device`; in a loader worker, its rank's."""
    return Place(**asdict(world.current()), device=resources.device_in_use or resources.choose_device())


def own_device() -> torch.device:
    """This rank's GPU, or the CPU. A GPU that torch cannot use is an error."""
    resources.refuse_unusable_gpus("auto")
    return resources.choose_device()
