"""One memory-mapped store of preprocessed cases, and the datasets over it."""
