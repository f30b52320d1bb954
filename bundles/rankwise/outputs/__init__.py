"""The files that a run leaves, as plain functions."""
