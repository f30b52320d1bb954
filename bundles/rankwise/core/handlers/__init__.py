"""Checkpoints, stopping, logs and timing, for our engines and for MONAI's."""
