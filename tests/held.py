"""A handler for jobs that a test stops from outside."""

import time

from ignite.engine import Events

from rankwise.core.ranks import heartbeat


class Hold:
    """In each of `steps`, leaves the file `held_STEP` and waits until the job is told to stop."""

    def __init__(self, steps):
        self.steps = steps

    def attach(self, trainer):
        trainer.add_event_handler(Events.ITERATION_STARTED, self.hold)

    def hold(self, trainer):
        if trainer.state.iteration in self.steps:
            (trainer.job.output_dir / f"held_{trainer.state.iteration}").touch()
            while not heartbeat.stop_reason:
                time.sleep(0.05)
