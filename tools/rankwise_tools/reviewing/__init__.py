"""Looking over predictions, and taking the corrected ones into a dataset."""
