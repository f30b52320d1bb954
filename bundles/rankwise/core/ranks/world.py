"""Who we are. No module outside this folder asks `torch.distributed` or the launcher's environment."""

import itertools
import json
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankwise.core.ranks import heartbeat
from rankwise.errors import Stopped, UserError

T = TypeVar("T")

# Hangs are the watchdog's business, since only it can tell a slow rank from a stuck one.
NO_TIMEOUT = timedelta(days=7)
# Once all ranks are there, connecting them takes seconds.
CONNECT_SECONDS = 300.0
NETWORK_REMEDY = (
    "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that all nodes share (see `ip address`), and check "
    "that no firewall closes ports between them."
)
NCCL_REMEDY = (
    "NCCL_DEBUG=INFO shows where NCCL stops. Within a node, try NCCL_P2P_DISABLE=1, and --gpus-per-node instead of "
    "--gpus-per-task; between nodes, set NCCL_SOCKET_IFNAME or try NCCL_IB_DISABLE=1. --backend gloo needs no NCCL."
)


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
    store: Any
    shared: Any  # a client of its own, since torch holds the store's lock while it waits for a key
    ours: bool
    interface: str | None = None
    control: Any = None  # gloo, so that agreeing on something never waits for the device
    device: torch.device | None = None
    groups: dict[tuple[int, int], Any] = field(default_factory=dict)
    roll_calls: int = 0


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
    elif "SLURM_PROCID" in env:
        from rankwise.core.ranks import slurm

        place = int(env["SLURM_PROCID"]), slurm.tasks(), int(env.get("SLURM_LOCALID", 0)), slurm.tasks_a_node()
        return World(*place, "srun") if slurm.tasks() > 1 else World()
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


def launcher_pid() -> int | None:
    """The process whose death should end this rank."""
    launcher = current().launcher
    if launcher == "rankwise":
        return int(os.environ["RANKWISE_LAUNCHER"])
    return os.getppid() if launcher in ("torchrun", "spawn") else None


def error_file() -> str | None:
    """Where the launcher looks for the cause of a failure, to print it last."""
    return os.environ.get("TORCHELASTIC_ERROR_FILE")


def _master(world: World) -> tuple[str, int]:
    env = dict(os.environ)
    if world.launcher == "srun":
        from rankwise.core.ranks import slurm

        env = slurm.rendezvous() | env
    if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT", "").isdigit()):
        raise UserError(f"WORLD_SIZE is {world.size}, but MASTER_ADDR or MASTER_PORT is not set or valid. Set both.")
    return env["MASTER_ADDR"], int(env["MASTER_PORT"])


def _rendezvous(world: World) -> Any:
    host, port = _master(world)
    in_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    silence = (
        f"Rank {world.rank} on {socket.gethostname()} got no answer from the rendezvous at {host}:{port}. Check that "
        "rank 0 has started, that MASTER_ADDR names its node as this one knows it, and that the port is open."
    )
    with heartbeat.waiting(lambda: silence):
        if in_launcher:
            try:  # a launcher that died while we were importing would otherwise be waited for without end
                socket.create_connection((host, port)).close()
            except ConnectionRefusedError as error:
                raise UserError(f"The launcher at {host}:{port} is gone. Start the job again.") from error
            except OSError as error:
                raise UserError(f"{error}. {silence}") from error
        hosts = world.is_leader and not in_launcher
        return dist.TCPStore(host, port, None, hosts, NO_TIMEOUT, wait_for_workers=False, multi_tenant=True)


_rounds = itertools.count()


def find_ranks() -> World:
    """Find the other ranks, without making a process group. `roll_call` and `shared_store` work from here on."""
    global _connection
    world = current()
    if world.size == 1 or _connected():
        return world
    from rankwise.core.ranks import network  # one process needs none

    ours = not dist.is_initialized()
    server = store = _rendezvous(world) if ours else dist.distributed_c10d._get_default_store()
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    # torchrun keeps its store over restarts, with the dead ranks' addresses in it.
    own: Any = dist.PrefixStore(f"rankwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rounds)}", store)
    _connection = connection = _Connection(world, dist.group.WORLD, own, own.clone(), ours)
    host, master = socket.gethostname(), getattr(server, "host", os.environ.get("MASTER_ADDR", "localhost"))
    hosts, addresses = zip(*roll_call((host, network.address_towards(master))), strict=True)
    connection.interface = os.environ.get("GLOO_SOCKET_IFNAME") or network.gloo_interface(world.rank, addresses)
    if world.launcher != "srun" and "LOCAL_RANK" not in os.environ:
        connection.world = replace(world, local_rank=hosts[: world.rank].count(host), local_size=hosts.count(host))
    return connection.world


def roll_call(value: Any) -> list[Any]:
    """Like `gather`, but slower. It needs only `find_ranks`, and if it hangs it can tell who is missing."""
    if not (connection := _connected()):
        return [value]
    connection.roll_calls += 1
    keys = [f"roll{connection.roll_calls}/{rank}" for rank in range(connection.world.size)]
    connection.store.set(keys[connection.world.rank], json.dumps(value))
    missing = list(range(len(keys)))

    def explain() -> str:
        return (
            f"Of {len(keys)} ranks, these did not report: {', '.join(map(str, missing))}. See their output, and check "
            "that all were started, with the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE."
        )

    with heartbeat.waiting(explain):
        while missing := [rank for rank in missing if not connection.store.check([keys[rank]])]:
            time.sleep(0.02)
    return [json.loads(text) for text in connection.store.multi_get(keys)]


@contextmanager
def _environment(**changes: str | None) -> Iterator[None]:
    """Set variables, or unset those that are None, for a while."""
    before = {name: os.environ.pop(name) for name in changes if name in os.environ}
    os.environ.update({name: value for name, value in changes.items() if value is not None})
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _connecting(name: str) -> Iterator[None]:
    """For making process groups, which have no time limit of their own."""
    message = f"The ranks found each other, but {name} could not connect them. "
    message += NCCL_REMEDY if "nccl" in name else NETWORK_REMEDY
    with _environment(GLOO_SOCKET_IFNAME=interface()), heartbeat.waiting(lambda: message, CONNECT_SECONDS):
        yield


def connect(backend: str = "gloo", device: torch.device | None = None) -> World:
    """Join the other ranks, through the caller's process group if there is one. One process needs none."""
    world = find_ranks()
    if not (connection := _connected()):
        return world
    if connection.control is None:
        with _connecting("gloo"):  # NCCL does nothing before its first collective
            if connection.ours:
                if not (":" in backend or dist.is_backend_available(backend)):
                    raise UserError(f"torch {torch.__version__} has no backend {backend!r}. Pass --backend gloo.")
                place = {"rank": world.rank, "world_size": world.size, "store": connection.store}
                dist.init_process_group(backend, timeout=NO_TIMEOUT, **place)
                connection.default_group = dist.group.WORLD
            connection.control = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
    if device is not None:
        connection.device = device
        first_ranks(world.size)
    return world


def first_ranks(count: int, team_size: int = 0) -> Any:
    """A process group of ranks 0 to `count` - 1, or this rank's team of them, that has carried data. All must ask."""
    world, size = connect(), team_size or count
    if not (connection := _connected()):
        return dist.group.WORLD
    if (count, team_size) not in connection.groups:
        gather(None)  # the time limit is for connecting, not for a rank that comes late
        with _connecting(str(backend())):
            groups = [dist.group.WORLD]
            if team_size or count < world.size:  # a team's data must not queue behind the gradients
                groups = [
                    dist.new_group(list(range(first, first + size)), NO_TIMEOUT) for first in range(0, count, size)
                ]
            group = groups[min(world.rank, count - 1) // size]
            if world.rank < count and connection.device and connection.device.type != "meta":
                for length in (1, 2**22):  # NCCL connects each algorithm on first use, and chooses by size
                    ones = torch.ones(length, device=connection.device)
                    sum_over(group, ones)
                    if not bool((ones == size).all()):
                        raise UserError(f"A sum over {size} ranks came out wrong. {NCCL_REMEDY}")
        connection.groups[count, team_size] = group
    return connection.groups[count, team_size]


def backend() -> str | None:
    """That of the default process group, if there is one."""
    return str(dist.get_backend()) if dist.is_initialized() else None


def interface() -> str | None:
    """The network interface that gloo is told to use, if any."""
    connection = _connected()
    return connection.interface if connection else None


def sync_ignite() -> None:
    """Make ignite's hidden gloo group now, on all ranks, without letting it rewrite LOCAL_RANK from Slurm."""
    import ignite.distributed

    if current().size > 1:
        gather(None)  # importing can take one rank much longer than another
        with _connecting("gloo"), _environment(LOCAL_RANK=str(current().local_rank), SLURM_JOB_ID=None):
            ignite.distributed.sync()


def disconnect() -> None:
    """Leave the process group, if `connect` made it."""
    global _connection
    if (connection := _connected()) and connection.ours:
        gather(None)
        _connection = None
        dist.destroy_process_group()


def shared_store() -> Any:
    """A key-value store that all ranks can use at any time and from any thread, or None when not connected."""
    connection = _connected()
    return connection.shared if connection else None


def control() -> Any:
    """The gloo group of all ranks."""
    connect()
    return _connection.control if _connection else None


def gather(value: Any) -> list[Any]:
    """Every rank's JSON-like value, in rank order."""
    size = current().size
    if size == 1:
        return [value]
    texts: list[Any] = [None] * size
    dist.all_gather_object(texts, json.dumps(value), group=control())
    return [json.loads(text) for text in texts]


def gather_numbers(values: list[float]) -> torch.Tensor:
    """A row of numbers from each rank. Cheap enough for every step."""
    row = torch.tensor(values, dtype=torch.float64)
    size = current().size
    if size == 1:
        return row[None]
    rows = [torch.empty_like(row) for _ in range(size)]
    dist.all_gather(rows, row, group=control())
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


def share_weights(network: torch.nn.Module) -> None:
    """Give every rank rank 0's weights and statistics, unless all have them. A rank that sits training out has not."""
    if current().size > 1:
        tensors = [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.dtype != torch.bool]
        sums = gather_numbers([float(sum(tensor.detach().sum(dtype=torch.float64) for tensor in tensors))])
        if (sums != sums[0]).any():
            for tensor in tensors:
                on_host = tensor.detach().cpu().contiguous()
                dist.broadcast(on_host, 0, group=control())
                tensor.detach().copy_(on_host)


def bytes_from_leader(payload: bytes | None) -> bytes:
    if current().size == 1:
        return payload or b""
    box = [payload]
    dist.broadcast_object_list(box, 0, group=control())
    return box[0] or b""


def sum_over(group: Any, tensor: torch.Tensor) -> None:
    """Sum in place over a group from `first_ranks`. None is a group of one."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
