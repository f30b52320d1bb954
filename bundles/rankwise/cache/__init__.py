"""The datasets that keep preprocessed cases in the store."""
