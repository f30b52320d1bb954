"""`rankwise report`: a run's page, or a comparison of several."""

import os
from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.errors import UserError
from rankwise.segmentation.report import page
from rankwise.segmentation.report.report import write_report
from rankwise_tools.results.comparison import compare
from rankwise_tools.results.manifest import MANIFEST
from rankwise_tools.terminal import as_text


def report(*runs: Any, output: Any = None) -> Path:
    """Write a run's report as a web page. Given several runs, or the output_dir of `rankwise folds`, compare them.

    Args:
        runs: output folders of training or evaluation.
        output: the file to write; left out, report.html in the one folder given, or comparison.html here.
    """
    if not runs or output is True:
        raise UserError("Give a run's output_dir, or several, and with --output a file's name.")
    given = list(dict.fromkeys(Path(os.path.abspath(os.path.expanduser(run))) for run in runs))
    folders = list(dict.fromkeys(run for folder in given for run in _runs_in(folder)))
    path = Path(output or (given[0] / "report.html" if len(given) == 1 else "comparison.html")).expanduser()
    try:
        owned.refuse_foreign(path, "report", page.is_page, "--output")
        path.parent.mkdir(parents=True, exist_ok=True)
        if len(given) == 1 and folders == given:
            write_report(given[0], path)
        else:
            print(as_text(*compare(folders, path, given[0] if len(given) == 1 else None)))
    except OSError as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Pass --output with another file.") from error
    print(f"Wrote {path}.\nNext: open it in a browser.")
    return path.absolute()


def _runs_in(folder: Path) -> list[Path]:
    patterns = (
        ["fold_*/metrics.jsonl", "*/fold_*/metrics.jsonl"] if (folder / MANIFEST).is_file() else ["metrics.jsonl"]
    )
    if found := sorted(path.parent for pattern in patterns for path in folder.glob(pattern)):
        return found
    raise UserError(f"{folder} holds no run: it has no metrics.jsonl. Give the output_dir of a run that has started.")
