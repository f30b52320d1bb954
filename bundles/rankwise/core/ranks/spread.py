"""Splitting per-case work among ranks and their local processes."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import count
from typing import Any

from tqdm import tqdm

from rankwise.core.ranks import heartbeat, resources, world
from rankwise.core.ranks.allocator import release_freed_memory
from rankwise.core.ranks.workers import in_workers
from rankwise.wording import counted

logger = logging.getLogger(__name__)

LINE_SECONDS = 15.0
_tasks = count()


class Progress:
    """Cases done by all ranks, shown by rank 0: a bar on a terminal, and a line now and then in the log."""

    def __init__(self, title: str, total: int) -> None:
        self.title, self.total, self.own = title, total, 0
        self.key = f"done/{next(_tasks)}"
        self.shown = time.monotonic()
        visible = world.current().is_leader and total > 0 and sys.stderr.isatty()
        self.bar = tqdm(desc=title, total=total, unit="case", leave=False) if visible else None

    def advance(self, cases: int = 1) -> None:
        self.own += cases
        store = world.shared_store()
        self.done = store.add(self.key, cases) if store else self.own
        if self.bar is not None:
            self.bar.update(self.done - self.bar.n)
        if time.monotonic() - self.shown > LINE_SECONDS * (1 if self.bar is None else 4):
            self.shown = time.monotonic()
            logger.info("%s: %d of %s", self.title, self.done, counted(self.total, "case"))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def spread(
    title: str,
    work: Callable[[int], Any],
    wanted: Sequence[int],
    team: str = "",
    peak_bytes: int = 0,
    forks: bool = True,
) -> dict[int, Any]:
    """Call `work` once for each index that any rank wants, and give every rank all JSON-like results.

    Ranks that name the same `team` (the cache that they see) and want the same indices split them. No more cases run
    at once on a host than its memory has room for at `peak_bytes` each. Work on a GPU rules out `forks`.
    All ranks must call this.
    """
    me, share = world.current(), resources.share()
    requests = world.gather([team, list(wanted)])
    mates = [rank for rank, request in enumerate(requests) if request == requests[me.rank]]
    room = min(world.gather(max(1, int(0.8 * resources.available_memory_bytes()) // max(peak_bytes, 1))))
    stride = -(-max(world.gather(share.ranks_on_host)) // room)
    mine = list(wanted)[mates.index(me.rank) :: len(mates)]
    processes = min(share.cores, room // share.ranks_on_host, len(mine))
    total = sum(len(request[1]) for rank, request in enumerate(requests) if requests.index(request) == rank)

    def do_mine() -> list[Any]:
        done = []
        with closing(in_workers(work, mine, processes if forks and processes > 1 else 0)) as results:
            for index, result in zip(mine, results, strict=True):
                done.append((index, result))
                progress.advance()
                heartbeat.safe_point()
        return done

    finished: dict[int, Any] = {}
    with closing(Progress(title, total)) as progress:
        for turn in range(stride):  # more than one turn only when memory cannot hold a case for every rank
            for part in world.together(do_mine if me.local_rank % stride == turn else list):
                finished.update(part)
    release_freed_memory()  # what the last case took
    return finished
