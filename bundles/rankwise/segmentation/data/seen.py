"""What weights were trained on, as their plan's `data.seen` lists it.

An entry is the digests of one image's channels. Where those are not known, it is `nnU-Net DATASET FOLD` or `case NAME`.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from rankwise import migrations
from rankwise.reading import read_json
from rankwise.segmentation.data.splits import Split
from rankwise.segmentation.data.survey import Record

IMPORTED = "nnU-Net "


def by(weights: str | Path, given_plan: str | None = None) -> set[str]:
    """Nothing for bare or packed weights, which do not say. `given_plan` stands in for one beside them."""
    path = Path(weights).with_name("plan.json")
    path = Path(given_plan) if given_plan and not path.is_file() else path
    plan = read_json(path) if path.is_file() else None
    if not isinstance(plan, dict):
        return set()
    if "seen" in plan.get("data", {}):
        return {*plan["data"]["seen"]}
    if source := plan.get("imported"):
        return {f"{IMPORTED}{source.get('dataset')} {source.get('fold', 'all')}"}
    own, pretrained = migrations.seen(path, plan)
    return own | (by(pretrained) if pretrained else set())


def among(seen: Collection[str], records: Mapping[str, Record]) -> set[str]:
    """The cases that have a seen image, also with its channels in another order, or with more or fewer of them."""
    holders: dict[str, list[set[str]]] = defaultdict(list)
    for entry in seen:
        for digest in entry.split():
            holders[digest].append({*entry.split()})

    def is_seen(name: str, record: Record) -> bool:
        own = {*record.identity.split()}
        is_part = any(own <= other or other <= own for digest in own for other in holders.get(digest, ()))
        return is_part or record.image_digest in seen or f"case {name}" in seen

    return {name for name, record in records.items() if is_seen(name, record)}


def by_nnunet(seen: Collection[str], dataset: str | None, split: Split) -> set[str]:
    """The cases of `split` that imported weights were trained on, if `dataset` is their dataset's name, or None."""
    sources = [entry.removeprefix(IMPORTED).rpartition(" ") for entry in seen if entry.startswith(IMPORTED)]
    folds = {fold for name, _, fold in sources if dataset in (name, None)}
    trained = {name for number, fold in enumerate(split) if str(number) in folds for name in fold["train"]}
    return trained | {name for fold in split if "all" in folds for part in fold.values() for name in part}
