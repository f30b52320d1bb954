"""The store of preprocessed cases, and the two datasets over it."""
