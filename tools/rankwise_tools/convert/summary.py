"""What `convert` prints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rankwise.segmentation.data.listing import Problem
from rankwise.wording import counted
from rankwise_tools.convert.merging import Outcome
from rankwise_tools.convert.model import Choice, Findings, listed
from rankwise_tools.terminal import as_text, printable

MOST_NAMED = 3


def _some(titles: Sequence[str]) -> str:
    return listed(titles[:MOST_NAMED]) + (f" and {len(titles) - MOST_NAMED} more" if titles[MOST_NAMED:] else "")


def inventory(findings: Findings, names: Mapping[Choice, str]) -> str:
    """A row for each series. Mask files, which name no series, are shown with a case's first."""
    choices, rows = {choice.examination: choice for choice in names}, []
    for examination in findings.examinations:
        choice = choices.get(examination)
        channels = choice.channels if choice else []
        for index, image in enumerate(dict.fromkeys([*channels, *examination.images])):
            drawn = [one for one in examination.annotations if image in one.on or not (one.on or index)]
            start = [names[choice] if choice else "-", examination.title] if index == 0 else ["", ""]
            structures = "; ".join(listed(one.names) for one in drawn)
            rows.append([*start, image, index if image in channels else "-", structures or "-"])
    return as_text(["case", "in the source", "series", "channel", "structures"], rows, str.ljust)


def classes(spellings: Mapping[str, list[str]], names: Sequence[str], drawn: Sequence[Sequence[str]]) -> str:
    """`drawn` has each case's classes."""
    rows = []
    for value, name in enumerate(names, start=1):
        others = [other for other in spellings.get(name, ()) if other != name]
        rows.append([value, name, f"{sum(name in own for own in drawn)} of {len(drawn)}", ", ".join(others)])
    return as_text(["value", "class", "drawn in", "also named"], rows, str.ljust)


def overlaps(outcomes: Mapping[str, Outcome]) -> str:
    found = defaultdict(dict)  # type: ignore[var-annotated]
    for title, outcome in outcomes.items():
        for later, earlier, voxels in outcome.overlaps:
            found[later, earlier][title] = voxels
    rows = [
        [later, earlier, sum(cases.values()), f"{len(cases)}: {_some(list(cases))}"]
        for (later, earlier), cases in found.items()
    ]
    table = as_text(["class", "overlaps", "voxels", "cases"], rows, str.ljust)
    return f"Overlaps, which go to the later class:\n{table}" if rows else "No classes overlap."


def problems(found: Sequence[Problem]) -> str:
    """A warning that many cases share is shown once. Errors come last, and each in full."""
    titles = defaultdict(list)
    for problem in dict.fromkeys(found):
        if not problem.is_error:
            titles[problem.message].append(problem.case)
    lines = [f"warning: {_some(cases)}: {message}" for message, cases in titles.items()]
    lines += [f"error: {problem}" for problem in dict.fromkeys(found) if problem.is_error]
    return "\n".join(map(printable, lines))


def cases(choices: Sequence[Choice]) -> str:
    labelled = [choice for choice in choices if choice.annotations]
    patients, others = {choice.examination.patient for choice in labelled}, len(choices) - len(labelled)
    more = f", and {others} without labels in imagesTs" if others else ""
    return f"{counted(len(labelled), 'case')} of {counted(len(patients), 'patient')}{more}"
