"""Faster kernels with the same parameters. A run imports only those of its device."""
