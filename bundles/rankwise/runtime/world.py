"""Who we are. No other module asks `torch.distributed` or the launcher's environment."""

import json
import multiprocessing
import os
import re
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankwise.errors import Stopped, UserError

T = TypeVar("T")

# Hangs are the watchdog's business, since only it can tell a slow rank from a stuck one.
NO_TIMEOUT = timedelta(days=7)
# Slurm numbers the batch script and interactive shells as steps from here up. They are not parallel tasks.
FIRST_SPECIAL_SLURM_STEP = 2**32 - 16


@dataclass(frozen=True)
class World:
    """A rank's place in its job. `launcher` is torchrun, rankwise, srun, spawn, other, or None for plain Python."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str | None = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0


@dataclass
class _Connection:
    world: World
    default_group: Any
    control: Any  # gloo, so that agreeing on something never waits for the device
    board: Any
    ours: bool


_connection: _Connection | None = None
_inherited: World | None = None


def current() -> World:
    """This process's place. In a loader worker, that of the rank which it serves."""
    if _inherited is not None:
        return _inherited
    if connection := _connected():
        return connection.world
    env = os.environ
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    elif (size := _slurm_tasks()) > 1:
        local_size = -(-size // int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1))))
        return World(int(env["SLURM_PROCID"]), size, int(env.get("SLURM_LOCALID", 0)), local_size, "srun")
    else:
        return World()
    return World(rank, size, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size)), _launcher())


def inherit(world: World) -> None:
    """Make a worker process answer for the rank that started it."""
    global _inherited
    _inherited = world


def _connected() -> _Connection | None:
    return _connection if _connection and _connection.default_group is dist.group.WORLD else None


def _launcher() -> str:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    if "RANKWISE_LAUNCHER" in os.environ:
        return "rankwise"
    return "spawn" if multiprocessing.parent_process() else "other"


def _slurm_tasks() -> int:
    env = os.environ
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    in_step = int(step) < FIRST_SPECIAL_SLURM_STEP if step else "SLURM_STEP_NUM_TASKS" in env
    if not in_step or "SLURM_PROCID" not in env:
        return 1
    return int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))


def first_slurm_host(nodelist: str) -> str:
    """`gpu[03-05,09],big1` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def launcher_pid() -> int | None:
    """The process whose death should end this rank."""
    launcher = current().launcher
    if launcher == "rankwise":
        return int(os.environ["RANKWISE_LAUNCHER"])
    return os.getppid() if launcher in ("torchrun", "spawn") else None


def error_file() -> str | None:
    """Where the launcher looks for the cause of a failure, to print it last."""
    return os.environ.get("TORCHELASTIC_ERROR_FILE")


def _rendezvous(world: World) -> Any:
    env = os.environ
    if world.launcher == "srun":
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
        env.setdefault("MASTER_ADDR", first_slurm_host(nodes or "localhost"))
        job_step = int(env.get("SLURM_JOB_ID", 0)) * 16 + int(env.get("SLURM_STEP_ID", 0))
        env.setdefault("MASTER_PORT", str(15000 + job_step % 15000))
    if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
        raise UserError(f"WORLD_SIZE is {world.size}, but MASTER_ADDR or MASTER_PORT is not set. Set both.")
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:  # a launcher that died while we were importing would otherwise be waited for without end
            socket.create_connection((env["MASTER_ADDR"], int(env["MASTER_PORT"]))).close()
        except ConnectionRefusedError as error:
            raise UserError("The launcher is gone. Start the job again.") from error
    store, _, _ = next(dist.rendezvous("env://", world.rank, world.size, timeout=NO_TIMEOUT))
    # torchrun keeps its store over restarts, with the dead ranks' addresses in it.
    return dist.PrefixStore(f"attempt{env.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rounds)}", store)


_rounds = iter(range(2**31))


def connect(backend: str = "gloo") -> World:
    """Join the other ranks, through the caller's process group if there is one. One process needs none."""
    global _connection
    world = current()
    if world.size == 1 or _connected():
        return world
    ours = not dist.is_initialized()
    if ours:
        store = _rendezvous(world)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=NO_TIMEOUT)
    control = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
    _connection = connection = _Connection(world, dist.group.WORLD, control, None, ours)
    hosts, tokens = zip(*gather((socket.gethostname(), uuid.uuid4().hex)), strict=True)
    if world.launcher != "srun" and "LOCAL_RANK" not in os.environ:
        host = hosts[world.rank]
        connection.world = World(
            world.rank, world.size, hosts[: world.rank].count(host), hosts.count(host), _launcher()
        )
    connection.board = dist.PrefixStore(tokens[0], dist.distributed_c10d._get_default_store())
    return connection.world


def sync_ignite() -> None:
    """Make ignite's hidden first collective now, on all ranks, without letting it rewrite LOCAL_RANK from Slurm."""
    import ignite.distributed

    if current().size > 1:
        os.environ.setdefault("LOCAL_RANK", str(current().local_rank))
        job_id = os.environ.pop("SLURM_JOB_ID", None)
        try:
            ignite.distributed.sync()
        finally:
            if job_id is not None:
                os.environ["SLURM_JOB_ID"] = job_id


def disconnect() -> None:
    """Leave the process group, if `connect` made it."""
    global _connection
    if (connection := _connected()) and connection.ours:
        gather(None)
        _connection = None
        dist.destroy_process_group()


def board() -> Any:
    """A key-value store that all ranks can use at any time and from any thread, or None when not connected."""
    connection = _connected()
    return connection.board if connection else None


def first_ranks(count: int) -> Any:
    """A process group of ranks 0 to `count` - 1. All ranks must ask."""
    return dist.group.WORLD if count == current().size else dist.new_group(list(range(count)), timeout=NO_TIMEOUT)


def _control() -> Any:
    connect()
    return _connection.control if _connection else None


def gather(value: Any) -> list[Any]:
    """Every rank's JSON-like value, in rank order."""
    size = current().size
    if size == 1:
        return [value]
    texts: list[Any] = [None] * size
    dist.all_gather_object(texts, json.dumps(value), group=_control())
    return [json.loads(text) for text in texts]


def gather_numbers(values: list[float]) -> torch.Tensor:
    """A row of numbers from each rank. Cheap enough for every step."""
    row = torch.tensor(values, dtype=torch.float64)
    size = current().size
    if size == 1:
        return row[None]
    rows = [torch.empty_like(row) for _ in range(size)]
    dist.all_gather(rows, row, group=_control())
    return torch.stack(rows)


def together(work: Callable[[], T]) -> list[T]:
    """Do each rank's own work and gather the results. If any rank was stopped in it, all are."""
    try:
        outcome: dict[str, Any] = {"result": work()}
    except Stopped as stop:
        outcome = {"stopped": str(stop)}
    outcomes = gather(outcome)
    for other in outcomes:
        if "stopped" in other:
            raise Stopped(other["stopped"])
    return [other["result"] for other in outcomes]


def from_leader(work: Callable[[], T]) -> T:
    """Do something on rank 0 alone and give everyone the result."""
    return together(lambda: work() if current().is_leader else None)[0]  # type: ignore[return-value]


def tensors_from_leader(tensors: list[torch.Tensor]) -> None:
    """Overwrite tensors, on any device, with rank 0's."""
    if current().size > 1:
        for tensor in tensors:
            on_host = tensor.detach().cpu().contiguous()
            dist.broadcast(on_host, 0, group=_control())
            tensor.detach().copy_(on_host)


def bytes_from_leader(payload: bytes | None) -> bytes:
    if current().size == 1:
        return payload or b""
    box = [payload]
    dist.broadcast_object_list(box, 0, group=_control())
    return box[0] or b""


def sum_over(group: Any, tensor: torch.Tensor) -> None:
    """Sum in place over a group from `first_ranks`. None is a group of one."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
