"""The handlers that keep those files."""
