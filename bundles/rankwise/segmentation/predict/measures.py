"""A predicted case's volumes, and the reasons to doubt them."""

from collections.abc import Mapping, Sequence
from typing import Any

from rankwise.segmentation.data import volumes
from rankwise.segmentation.plan.plan import Plan
from rankwise.wording import counted

Row = dict[str, Any]


def measure(case: Mapping[str, Any], plan: Plan) -> list[Row]:
    """For each class, and each frame of a cine scan: `voxels`, `volume_ml`, and a `warning` or None."""
    if "frames" in case:
        return [row | {"frame": index} for index, frame in enumerate(case["frames"]) for row in measure(frame, plan)]
    assert plan.labels is not None
    counts, voxel_ml, rows = volumes.count(case["pred"]), volumes.voxel_ml(case["geometry"]["affine"]), []
    for name, voxels in volumes.by_class(counts, volumes.classes_in(counts, plan.labels)).items():
        doubts = (
            volumes.doubt_about_removal(case.get("removed", {}).get(name, 0)),
            volumes.doubt_about_size(voxels * voxel_ml, plan.data.get("volumes_ml", {}).get(name)),
        )
        warning = ", and ".join(filter(None, doubts)) or None
        rows.append({"class": name, "volume_ml": voxels * voxel_ml, "voxels": voxels, "warning": warning})
    return rows


def doubt_about(rows: Sequence[Row]) -> str | None:
    """The warnings of one case in a line, with each class's first frame standing for the rest."""
    by_class: dict[str, list[Row]] = {}
    for row in rows:
        if row["warning"]:
            by_class.setdefault(row["class"], []).append(row)
    parts = []
    for name, (first, *others) in by_class.items():
        frame = f"in frame {first['frame']}, " if "frame" in first else ""
        more = f" ({counted(len(others), 'more frame is', 'more frames are')} doubtful)" if others else ""
        parts.append(f"{frame}{name} {first['warning']}{more}")
    return f"{'; '.join(parts)}. Look at its mask." if parts else None
