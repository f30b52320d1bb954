"""Faster CPU kernels with the same parameters. Only a run on a CPU imports them."""
