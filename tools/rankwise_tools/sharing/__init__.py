"""Packing, verifying and exporting a trained model."""
