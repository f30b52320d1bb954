"""One rank's part of `rankwise doctor`: the order of the checks, their time limits, and the verdict."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NoReturn

import psutil
import torch

from rankwise.core.cache.entries import Store
from rankwise.core.ranks import failure, heartbeat, logs, resources, startup, watchdog, world
from rankwise.wording import counted
from rankwise_tools.running import facts, trials

OK, SKIPPED, WARNING, FAILED = "ok", "skipped", "warning", "FAILED"
Outcome = tuple[str, str]
# A stuck rank must run out of time before those that wait for it, since only it knows where it is stuck.
MARGIN_SECONDS = 5.0
COMPILE_TIMEOUTS = 3
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Settings:
    device: str
    precision: str
    compile: bool | str
    backend: str
    cache_dir: str | None
    num_workers: int | str
    timeout: float


def _say(text: str) -> None:
    with suppress(OSError):
        sys.stdout.write(text + "\n")  # in one piece, since ranks share a terminal
        sys.stdout.flush()


def _line(state: str, name: str, text: str) -> str:
    return f"{state:<9}{name:<17}" + text.replace("\n", "\n" + " " * 26)


def _end_children() -> None:
    """A stuck worker or compiler would outlive us."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def _describe(error: BaseException) -> str:
    if message := failure.remedy(error):
        return message
    traceback.print_exception(error)
    return f"{failure.describe(error)}\nThis fault is not a known one. Please report it, with all of this output."


class Examination:
    """A check that a rank makes alone may fail, and the rest go on. One that needs all ranks ends the command."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.cache_dir)
        self.watchdog = watchdog.Watchdog(settings.timeout, self._abort, self._interrupt)
        self.who = f"rank {world.current().rank} on {socket.gethostname()}"
        self.name = "facts"  # of the check under way
        self.unshown_facts = ""
        self.failures: list[str] = []
        self.has_warned = False
        self.ending = threading.Lock()

    def run(self) -> NoReturn:
        with ExitStack() as cleanup:
            logs.to_console(cleanup)
            self.watchdog.start()
            for number in heartbeat.STOP_SIGNALS:  # there is nothing to save
                signal.signal(number, self._interrupt)
            try:
                self._examine()
                world.gather(None)  # rank 0 hosts the store, and must not leave while others read it
            except Exception as error:
                self._abort(*failure.first_cause(_describe(error)))
            self._conclude()

    def _examine(self) -> None:
        settings = self.settings
        self._introduce()
        self.name = "start-up"
        device = startup.join(settings.device, settings.backend)
        self.name = "devices"
        size, backend = world.current().size, world.backend()
        cores = resources.share().cores
        threads, workers = resources.divide_cores(cores, device, settings.num_workers)
        torch.set_num_threads(threads)
        self._report(self._judge_devices(device, cores, f"{counted(threads, 'thread')}, {counted(workers, 'worker')}"))

        if size > 1:
            self._together("gloo all-reduce", lambda: trials.all_reduce(world.control(), CPU), world.NETWORK_REMEDY)
        if size > 1 and device.type == "cuda":
            name, remedy = ("NCCL", world.NCCL_REMEDY) if backend == "nccl" else ("gloo", world.NETWORK_REMEDY)
            self._together(f"{name} all-reduce", lambda: trials.all_reduce(world.first_ranks(size), device), remedy)
        self._alone("cache", lambda: trials.cache(self.store), "Its file system does not answer. Set cache_dir.")
        self._check_loader(workers, device)

        precision = resources.choose_precision(settings.precision, device)
        remedy = f"Try --precision fp32. {world.NCCL_REMEDY if backend == 'nccl' else 'Try another node.'}"
        self._together("step", lambda: trials.step(device, precision), remedy)
        self._check_compiler(device, precision)

    def _introduce(self) -> None:
        settings = self.settings
        stuck = f"On {self.who}, nvidia-smi or the cache's disk does not answer. Try another node, or set cache_dir."
        with heartbeat.waiting(lambda: stuck):
            self.unshown_facts = facts.describe_rank(settings.device, self.store.cache_dir)
        self.name = "rendezvous"
        me = world.find_ranks()
        if me.size > 1:  # only now is it known which ranks share a host, and so which GPU is ours
            self.unshown_facts = facts.describe_rank(settings.device, self.store.cache_dir)
        everyone, self.unshown_facts = world.roll_call((socket.gethostname(), self.unshown_facts)), ""
        if me.is_leader:
            _say("\n\n".join(text for _, text in everyone) + "\n")
        hosts = counted(len({host for host, _ in everyone}), "host")
        route = f", gloo on {world.interface()}" if world.interface() else ""
        alone = "one process needs none; --nproc N tries several"
        self._report((OK, f"{me.size} ranks on {hosts}{route}") if me.size > 1 else (SKIPPED, alone))

    def _judge_devices(self, device: torch.device, cores: int, shares: str) -> Outcome:
        backend = f" over {world.backend()}" if world.backend() else ""
        text = f"{device.type}{backend}; a rank has {counted(cores, 'core')}: {shares}"
        if device.type == "cuda" and cores == 1:
            return WARNING, f"{text}\nOne core cannot feed a GPU. Give both sbatch and srun --cpus-per-task."
        if self.settings.precision == "bf16" and not resources.has_native_bf16(device):
            return WARNING, f"{text}\nThis device only emulates bf16, which is slow. Use --precision auto."
        return OK, text

    def _check_loader(self, workers: int, device: torch.device) -> None:
        if self.settings.num_workers == 0:
            self.name = "loader worker"
            return self._report((SKIPPED, "num_workers is 0"))
        stuck = "A worker gives no sample. Pass --num_workers 0, and check the node's memory and /dev/shm."
        # Where a run would start no worker, one that fails does no harm.
        self._alone(
            "loader worker", lambda: trials.loader(max(workers, 1), device), stuck, FAILED if workers else WARNING
        )

    def _check_compiler(self, device: torch.device, precision: str) -> None:
        """In a thread, which can be left behind if it is stuck."""
        self.name, option = "compiled step", self.settings.compile
        if option is False:
            return self._report((SKIPPED, "compile is false"))
        unused = option == "auto" and device.type == "cpu"
        limit = self.settings.timeout * (1 if unused else COMPILE_TIMEOUTS)
        self.watchdog.hang_timeout_seconds = limit + MARGIN_SECONDS
        result: Future[str] = Future()

        def attempt() -> None:
            try:
                result.set_result(trials.compiled_step(device, precision, briefly=unused))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=attempt, daemon=True).start()
        note = "\nOn a CPU, runs compile only with --compile true." if unused else ""
        if not wait([result], limit).done:
            stuck = (
                f"The compiler did not finish in {limit:g} seconds. If the machine is busy, raise --timeout. Otherwise "
                "set TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR to a local disk, or pass --compile false."
            )
            self._report((WARNING if unused else FAILED, stuck + note), limit)
        elif error := result.exception():
            note = note or ("\nUnder --compile auto, runs go on without compiling." if option == "auto" else "")
            self._report((WARNING if option == "auto" else FAILED, _describe(error) + note), limit)
        else:
            self._report((OK, result.result() + note), limit)

    def _timed(self, trial: Callable[[], str], remedy: str) -> str:
        with heartbeat.waiting(lambda: f"The {self.name} hangs on {self.who}. {remedy}"):
            return trial()

    def _together(self, name: str, trial: Callable[[], str], remedy: str) -> None:
        self.name = name
        self._report((OK, self._timed(trial, remedy)))

    def _alone(self, name: str, trial: Callable[[], str], remedy: str, if_it_fails: str = FAILED) -> None:
        self.name = name
        try:
            outcome = OK, self._timed(trial, remedy)
        except Exception as error:
            outcome = if_it_fails, _describe(error)
        self._report(outcome)

    def _report(self, outcome: Outcome, limit: float = 0) -> None:
        """Print the check's worst outcome, once for each text."""
        if self.ending.locked():  # killing a stuck worker makes its check fail, which is no news
            self.ending.acquire()
        self.watchdog.hang_timeout_seconds = max(limit, self.settings.timeout) + MARGIN_SECONDS
        outcomes = world.roll_call(outcome)
        self.watchdog.hang_timeout_seconds = self.settings.timeout
        worst = max((state for state, _ in outcomes), key=(SKIPPED, OK, WARNING, FAILED).index)
        ranks: dict[str, list[str]] = {}
        for rank, (state, text) in enumerate(outcomes):
            if state == worst and (worst in (WARNING, FAILED) or not ranks):
                ranks.setdefault(text, []).append(str(rank))
        for text, numbers in ranks.items():
            if worst in (WARNING, FAILED) and len(numbers) < len(outcomes):
                text = f"{'Ranks' if len(numbers) > 1 else 'Rank'} {', '.join(numbers)}: {text}"
            if worst == FAILED:
                self.failures.append(f"{self.name}: {text}")
            if world.current().is_leader:
                _say(_line(worst, self.name, text))
        if worst == WARNING:
            self.has_warned = True

    def _conclude(self) -> NoReturn:
        self.watchdog.close(restore_signals=False)
        self.ending.acquire()
        _end_children()
        if self.failures:
            message = "\n".join(["A run would fail.", *self.failures])
            if world.current().is_leader or world.error_file():
                failure.die(message, first=True)
            os._exit(1)
        if world.current().is_leader:
            _say(f"\nA run should work here{', but see the warnings' if self.has_warned else ''}.")
        os._exit(0)  # an orderly exit would wait for a stuck compiler

    def _abort(self, message: str, first: bool) -> NoReturn:
        self.ending.acquire()  # the watchdog and the main thread may both come here
        if self.unshown_facts:
            _say(self.unshown_facts + "\n")
        if first:
            _say(_line(FAILED, self.name, message))
        _end_children()
        failure.die(f"A run would fail.\n{self.name}: {message}", first=first)

    def _interrupt(self, *_: object) -> None:
        if not self.ending.locked():
            _end_children()
            os._exit(heartbeat.EXIT_STOPPED)
