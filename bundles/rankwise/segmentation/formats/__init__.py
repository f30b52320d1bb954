"""Masks in formats other than NIfTI. Each module named in `report/predictions.py` has `encode(segmentation)`."""
