"""From a folder or a list to checked cases and their folds."""
