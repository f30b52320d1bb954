"""Samples, the step, validation and checkpoints."""
