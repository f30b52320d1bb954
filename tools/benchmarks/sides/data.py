"""Making a benchmark's phantoms in a process of its own."""

from benchmarks import gpu, workspace


def task(network: str, small: bool) -> workspace.Task:
    return gpu.NETWORKS[network](small)
