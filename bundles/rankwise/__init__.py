"""Components for MONAI bundles that behave the same on any number of ranks."""

__version__ = "0.1.0"
