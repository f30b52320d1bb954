"""Benchmarks of rankwise beside its peers."""
