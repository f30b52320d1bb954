"""Looking at a dataset, and caching it."""
