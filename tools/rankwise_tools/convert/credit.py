"""The source's licence and citation, which go with its data."""

from pathlib import Path

from rankwise import owned
from rankwise.reading import read_json
from rankwise.segmentation.data.listing import visible
from rankwise_tools.sharing.data_terms import CITATION_FILE, LICENCE_FILE

# From BIDS's dataset_description.json to nnU-Net's dataset.json.
BIDS_KEYS = {"name": ("Name",), "licence": ("License",), "citation": ("HowToAcknowledge", "DatasetDOI")}


def _near_top(root: Path) -> list[Path]:
    """The files in `root`, then those one folder down, where archives and BIDS's `rawdata/` keep theirs."""
    below = [folder for folder in visible(root) if folder.is_dir() and folder.name != "derivatives"]
    return [path for folder in (root, *below) for path in sorted(folder.glob("*"))]


def carry_over(root: Path, folder: Path) -> dict[str, str]:
    """Copy the licence and citation files into `folder`, each text once, and return the entries for dataset.json."""
    files, texts, names = _near_top(root), set[bytes](), set[str]()
    for path in files:
        is_terms = LICENCE_FILE.fullmatch(path.name) or CITATION_FILE.fullmatch(path.name)
        if is_terms and path.is_file() and (content := path.read_bytes()) not in texts:
            name = path.name if path.name not in names else f"{path.stem}_{len(texts) + 1}{path.suffix}"
            texts.add(content)
            names.add(name)
            if not (folder / name).exists() or (folder / name).read_bytes() != content:
                owned.write(folder / name, content)
    described: dict = next((read_json(path) for path in files if path.name == "dataset_description.json"), {})
    found = {
        key: " ".join(str(described[name]) for name in theirs if described.get(name))
        for key, theirs in BIDS_KEYS.items()
        if isinstance(described, dict)
    }
    return {key: value for key, value in found.items() if value}
