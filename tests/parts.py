"""A user's own components, for overlays in tests."""

import os
import resource
import signal
import time
from pathlib import Path

import torch
from ignite.engine import Events
from monai.transforms import Transform

import rankwise
from rankwise.core.engine.events import last
from rankwise.core.ranks import heartbeat


class Tally(Transform):
    """Notes each case that it sees, taking `seconds` over it."""

    def __init__(self, path, seconds=0.0):
        self.path, self.seconds = path, seconds

    def __call__(self, data):
        with open(self.path, "a") as file:
            print(data["name"], file=file)
        time.sleep(self.seconds)
        return data


class NotePlace(Transform):
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, data):
        me, in_worker = rankwise.whoami(), torch.utils.data.get_worker_info() is not None
        Path(self.folder, f"rank {me.rank} of {me.size} on {me.device}, worker {in_worker}").touch()
        return data


class CountReductions:
    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def attach(self, trainer):
        reduce = torch.distributed.all_reduce

        def counted(*args, **kwargs):
            self.count += 1
            return reduce(*args, **kwargs)

        torch.distributed.all_reduce = counted
        path = Path(self.folder, f"reductions_{rankwise.whoami().rank}")
        trainer.add_event_handler(Events.COMPLETED, lambda: path.write_text(str(self.count)))


class Mishap:
    """Does something to one rank at the start of one step. With `once`, a file, only the first time."""

    def __init__(self, kind, step, rank=0, once=None):
        self.kind, self.step, self.rank, self.once = kind, step, rank, once

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED(once=self.step), self.strike)

    def strike(self, engine):
        if rankwise.whoami().rank != self.rank or (self.once and os.path.exists(self.once)):
            return
        if self.once:
            Path(self.once).touch()
        if self.kind.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[self.kind])
        elif self.kind == "hang":
            time.sleep(3600)
        elif self.kind == "nan":
            engine.state.batch[0]["image"].fill_(float("nan"))
        elif self.kind == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        else:
            raise KeyError("the first cause")


class RunOutOfTime:
    """Puts the clock forward by an hour at the start of one step, and waits until that is noticed."""

    def __init__(self, step):
        self.step = step

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED(once=self.step), self.strike)

    def strike(self):
        clock = time.time
        time.time = lambda: clock() + 3600
        while not heartbeat.stop_reason:
            time.sleep(0.01)


class Overwrite:
    """Copies a file once all other handlers have seen the run start."""

    def __init__(self, source, target):
        self.source, self.target = source, target

    def attach(self, engine):
        last(engine, Events.STARTED, lambda: Path(self.target).write_bytes(Path(self.source).read_bytes()))


class Pace:
    """Makes each iteration last, so that a test can act in the middle of a run."""

    def __init__(self, seconds):
        self.seconds = seconds

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: time.sleep(self.seconds))


class FillSharedMemory(Transform):
    """Makes this loader worker's shared memory run out, as a small /dev/shm does."""

    def __call__(self, data):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return data
