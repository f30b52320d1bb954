"""The `rankwise` command. A subcommand's module is imported only when it is called, so that help is instant."""

import importlib
import io
import sys

import fire

from rankwise.errors import user_error_in

# name: (module and function, arguments, what it does)
COMMANDS = {
    "demo": ("running.demo.demo", "", "Train, evaluate and predict on generated phantoms."),
    "list": ("catalogue.list_bundles", "", "List the bundles."),
    "copy": ("catalogue.copy", "BUNDLE DIR", "Copy a bundle, to edit it."),
    "adopt": ("running.adopt.adopt", "BUNDLE", "Let a bundle of your own train alike on any ranks, and resume."),
    "convert": ("convert.command.convert", "SOURCE", "Make a dataset of DICOM, mask files, Slicer's files or BIDS."),
    "check": ("data.check.check", "DATA", "List a dataset's problems, and show its plan."),
    "preview": ("data.preview.preview", "BUNDLE", "Draw training patches, before and after augmentation."),
    "cache": ("data.cache.cache", "[list|build|prune]", "Look at, fill or prune the cache."),
    "doctor": ("running.doctor.doctor", "[--nproc N]", "Try everything that a run needs from this machine or job."),
    "launch": ("running.launch.launch", "BUNDLE", "Run a bundle on several ranks of this machine."),
    "folds": ("running.folds.folds", "BUNDLE", "Cross-validate, or run a list of experiments, on the devices at hand."),
    "scale": ("running.scale.scale", "BUNDLE", "Measure which use of this machine finishes sooner."),
    "score": ("results.score.score", "PREDICTIONS LABELS", "Score a folder of masks against another."),
    "compare": ("results.compare.compare", "A B...", "Compare the scores of runs, with intervals and p-values."),
    "report": ("results.report.report", "RUN...", "Write a run's report, or compare several runs."),
    "import": ("importing.command.import_model", "MODEL --output_dir RUN", "Make a run of a trained nnU-Net model."),
    "pack": ("sharing.pack.pack", "RUN --output FILE.zip", "Make a self-contained bundle of a trained model."),
    "verify": ("sharing.verify.verify", "BUNDLE_OR_ZIP", "Check a bundle as the model zoo does."),
    "export": ("sharing.export.export", "RUN", "Write TorchScript and ONNX."),
}


def usage() -> str:
    lines = [f"  {f'{name} {arguments}':<28}{summary}" for name, (_, arguments, summary) in COMMANDS.items()]
    return "\n".join(["Usage: rankwise COMMAND ...", "", *lines, "", "`rankwise COMMAND --help` says more."])


def as_text(words: list[str]) -> list[str]:
    """Quote every value, because fire would read 2024.10 as a number and cut a#b short. Commands get strings."""

    def quote(word: str) -> str:
        flag, equals, value = word.partition("=")
        if word.startswith("--") or word == "-h":
            return f"{flag}={value!r}" if equals else word
        return repr(word)

    return [quote(word) for word in words]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal's encoding lacks must not end a command
        sys.stdout.reconfigure(errors="backslashreplace")
    name, *words = sys.argv[1:] or ["--help"]
    if name in ("--help", "-h", "help"):
        print(usage())
        return
    if name not in COMMANDS:
        sys.exit(f"rankwise: error: there is no command {name!r}.\n\n{usage()}")
    module, function = COMMANDS[name][0].rsplit(".", 1)
    command = getattr(importlib.import_module(f"rankwise_tools.{module}"), function)
    wants_help = "--help" in words or "-h" in words
    try:
        fire.Fire({name: command}, [name, *(["--", "--help"] if wants_help else as_text(words))], "rankwise")
    except Exception as error:
        if (cause := user_error_in(error)) is None:
            if not (isinstance(error, OSError) and error.filename):
                raise
            sys.exit(f"rankwise: error: Cannot use {error.filename}: {error.strerror}. Mend that, or choose another.")
        # A worker's error arrives with the worker's traceback in its text.
        sys.exit(f"rankwise: error: {str(cause).rpartition('UserError: ')[2].strip()}")
    except KeyboardInterrupt:
        sys.exit(130)
