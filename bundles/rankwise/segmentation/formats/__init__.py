"""Masks in formats other than NIfTI. Each module named in `report/outputs.py` has `encode(segmentation)`."""
