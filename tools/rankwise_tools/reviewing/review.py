"""`rankwise review`: a page of the predicted cases, worst first."""

from pathlib import Path
from typing import Any

from rankwise import owned
from rankwise.core.ranks.spread import spread
from rankwise.errors import UserError
from rankwise.limits import memory_for
from rankwise.reading import read_json
from rankwise.segmentation.data import drafts
from rankwise.segmentation.data.listing import Case
from rankwise.segmentation.data.survey import peak_bytes
from rankwise.segmentation.report import page
from rankwise.segmentation.report.volumes import REVIEW_RECORDS
from rankwise.wording import counted
from rankwise_tools.reviewing import review_page, review_pictures
from rankwise_tools.reviewing.corrections import Predicted, folder_of
from rankwise_tools.terminal import close, typed


def review(predictions: Any, images: Any = None) -> Path:
    """Write PREDICTIONS/review.html: each case with its flags, its most doubtful slices and its files, worst first.

    Args:
        predictions: the output_dir of an inference.
        images: the folder of the scans, if they have moved since they were predicted.
    """
    folder, places = folder_of(predictions), [folder_of(images)] if images else []
    if not (folder / REVIEW_RECORDS).is_file():
        raise UserError(f"{folder} has no estimates to review. Run inference into it, to its end.")
    path, records = folder / "review.html", read_json(folder / REVIEW_RECORDS)
    if path.exists() and not (owned.is_ours(path) or page.is_page(path)):
        raise UserError(f"{path} exists and is no page of ours. Move it away.")

    def draw(index: int) -> dict[str, Any]:
        record = records[index]
        try:
            if not (draft := drafts.read(folder, record["case"])):
                raise UserError("it is not known what it was predicted from. Run inference again.")
            with memory_for(record["case"]):
                predicted = Predicted(folder, draft, [*places, *(Path(scan).parent for scan in record["images"])])
                moved = [predicted.find(scan) for scan in record["images"]]
                return review_pictures.draw(predicted, record) | {"scans": moved}
        except UserError as error:
            return {"error": str(error)}

    peak = max((peak_bytes(Case(record["case"], record["images"])) for record in records[:5]), default=0)
    drawn = [one for _, one in sorted(spread("Drawing", draw, range(len(records)), peak_bytes=peak).items())]
    review_page.write(path, records, drawn)
    if lacking := [f"{r['case']}: {one['error']}" for r, one in zip(records, drawn, strict=True) if "error" in one]:
        print(f"Warning: {counted(len(lacking), 'case has', 'cases have')} no pictures, such as {lacking[0]}")
    flagged = sum(bool(record["flags"]) for record in records)
    result = f"{flagged} of {counted(len(records), 'case')} flagged. Save a corrected mask in its prediction's place."
    close(result, {"Page": path}, [typed("accept", folder, "--dataset_dir", "DATA")])
    return path
