"""From the surveyed cases to preprocessing, labels and architecture."""
