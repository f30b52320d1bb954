"""A run's options. `options.schema.json` declares each, with its default."""

from types import SimpleNamespace


class Options(SimpleNamespace):
    """Checked options, as attributes. Those that a bundle does not list have the schema's default."""
