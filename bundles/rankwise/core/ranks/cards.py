"""Who else computes on a GPU."""

import subprocess

import torch

# A process with less has only opened the card, as a neighbouring rank or an idle notebook may.
WORKING_MEBIBYTES = 1024
QUERY = ["nvidia-smi", "--query-compute-apps=gpu_uuid,used_memory", "--format=csv,noheader,nounits"]


def users(device: torch.device) -> tuple[str, int] | None:
    """The card's UUID, and how many processes work on it, ours included. None if the driver does not say.

    They are counted, since in a container the driver's process ids are not ours. Memory that is not in torch's books
    would prove nothing: NCCL, cuDNN and compiled kernels take gigabytes of it.
    """
    card = str(torch.cuda.get_device_properties(device).uuid)
    try:
        listing = subprocess.run(QUERY, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    sizes = [line.rpartition(",")[2].strip() for line in listing.splitlines() if card in line]
    return card, sum(size.isdigit() and int(size) >= WORKING_MEBIBYTES for size in sizes)
