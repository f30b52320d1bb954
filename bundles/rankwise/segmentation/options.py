"""A run's options. `options.schema.json` declares each, with its default."""

from pathlib import Path
from types import SimpleNamespace


class Options(SimpleNamespace):
    """Checked options, as attributes. Those that a bundle does not list have the schema's default."""


def models_dir(options: Options) -> Path:
    """In `output_dir`. Where that is left out, in the bundle, as the zoo has it."""
    root, output_dir = Path(options.bundle_root), Path(options.output_dir)
    return (root if output_dir == root / "eval" else output_dir) / "models"
