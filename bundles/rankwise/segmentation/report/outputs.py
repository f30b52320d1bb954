"""The files that a predicted case becomes, by the options `output_format` and `save_probabilities`."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import owned
from rankwise.errors import UserError
from rankwise.filenames import SUFFIXES
from rankwise.segmentation.data import volumes
from rankwise.segmentation.data.images import Image, is_dicom
from rankwise.segmentation.data.labels import Labels
from rankwise.segmentation.data.masks import PROBABILITIES
from rankwise.segmentation.options import Options
from rankwise.segmentation.predict.predictor import Predictor
from rankwise.segmentation.report.predictions import origin_of, write_prediction
from rankwise.segmentation.report.slices import colour
from rankwise.segmentation.sampling.cases import files_of
from rankwise.wording import counted

ENCODERS = {"seg.nrrd": "seg_nrrd", "dicom_seg": "dicom_seg", "rtstruct": "rtstruct"}  # modules of `formats/`
OF_DICOM = ("dicom_seg", "rtstruct")
# In a receipt, before the origin. Viewers drop what they do not know from these formats, so the file cannot hold it.
ORIGIN = "origin:"


class Outputs:
    """`kinds` are the formats, and then perhaps the probabilities."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder = folder
        self.kinds = [*options.output_format, PROBABILITIES] if options.save_probabilities else [*options.output_format]
        self.encoders = {kind: _encoder(kind) for kind in self.kinds if kind in ENCODERS}
        if options.cine and self.encoders:
            raise UserError(f"output_format {next(iter(self.encoders))} has no axis of time. With cine, use nifti.")

    def refuse_inputs(self, items: Sequence[dict[str, Any]]) -> None:
        """Those that a format cannot refer to."""
        if not (kind := next((kind for kind in self.kinds if kind in OF_DICOM), None)):
            return
        sources: list[Any] = [files_of(item)[0] for item in items]
        sources = [Path(source).parent if isinstance(source, Image) else Path(source) for source in sources]
        if others := [path for path in sources if not is_dicom(path)]:
            raise UserError(
                f"output_format {kind} refers to the slices of a DICOM series, but "
                f"{counted(len(others), 'case is', 'cases are')} not DICOM, such as {others[0]}. "
                "Predict from the DICOM folders, or use nifti or seg.nrrd."
            )
        if self.folder.resolve() in {path.resolve() for path in sources}:
            raise UserError(f"output_dir {self.folder} holds the slices themselves. Choose another.")

    def path(self, name: str, kind: str) -> Path:
        if kind == PROBABILITIES:
            return self.folder / PROBABILITIES / f"{name}{SUFFIXES['nifti']}"
        return self.folder / f"{name}{SUFFIXES[kind]}"

    def origin_of(self, name: str, kind: str) -> str | None:
        """What the file was made from; "" if it is absent or that is not known; None for someone else's file."""
        path = self.path(name, kind)
        if kind not in ENCODERS:
            return origin_of(path)
        if not path.exists():
            return ""
        words = owned.receipt(path)
        return next((word.removeprefix(ORIGIN) for word in words if word.startswith(ORIGIN)), "" if words else None)

    def write(self, case: Mapping[str, Any], kind: str, predictor: Predictor, model: str, origin: str) -> None:
        """`model` is the predictor's digest, and `origin` that of the model and the input."""
        path, geometry = self.path(case["name"], kind), case["geometry"]
        if kind in self.encoders:
            owned.write(path, self._encode(case, kind, predictor, model), private=kind in OF_DICOM)
            owned.sign(path, *owned.receipt(path), ORIGIN + origin)
        else:
            path.parent.mkdir(exist_ok=True)
            array = case[kind] if kind == PROBABILITIES else np.asarray(predictor.mask_of(case).dataobj)
            coding = predictor.output_coding
            labels = predictor.labels if coding == "auto" else Labels.of_brats(coding)
            write_prediction(path, array, np.array(geometry["affine"]), origin, geometry.get("header"), labels)

    def _encode(self, case: Mapping[str, Any], kind: str, predictor: Predictor, model: str) -> bytes:
        from rankwise.segmentation.formats.segmentation import Segment, Segmentation

        classes = volumes.classes_in(volumes.count(case["pred"]), predictor.labels)
        codes = predictor.plan.data.get("codes", {})
        segments = [
            Segment(name, members, tuple(bytes.fromhex(colour(place)[1:])), codes.get(name, {}))
            for place, (name, members) in enumerate(classes.items())
        ]
        source: Any = files_of(case["source"])[0]
        source = source if isinstance(source, Image) else Path(source)
        found = Segmentation(case["pred"], np.array(case["geometry"]["affine"]), segments, source, model)
        try:
            return bytes(self.encoders[kind](found))
        except (ValueError, LookupError, AttributeError, TypeError) as error:  # how the libraries refuse odd headers
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__} {error}."
            raise UserError(f"it cannot be written as {kind}: {cause} Export it again, or use nifti.") from error


def _encoder(kind: str) -> Any:
    try:
        return importlib.import_module(f"rankwise.segmentation.formats.{ENCODERS[kind]}").encode
    except ModuleNotFoundError as error:
        raise UserError(
            f"output_format {kind} needs the package {error.name}: pip install highdicom contourpy"
        ) from None
