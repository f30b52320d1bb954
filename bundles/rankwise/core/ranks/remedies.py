"""The errors of torch, gloo, NCCL and Triton that a user can mend, known by their text."""

import errno
import re
import traceback
from itertools import pairwise

from rankwise.core.ranks.world import NCCL_REMEDY, NETWORK_REMEDY

LOST_PEER = (
    "The connection to another rank broke. If that rank died, its own message or the launcher's has the cause; "
    "if none did, the network failed."
)
SHARED_MEMORY = (
    "Loader workers ran out of shared memory (/dev/shm). Enlarge it (docker run --shm-size 8g, or --ipc host), "
    "or pass --num_workers 0."
)
NO_SPACE = (
    "No space left to write, on the disk or under a quota or `ulimit -f`. Free some (see `rankwise cache`) or move "
    "output_dir or cache_dir, then run the same command again. Earlier checkpoints are whole."
)
GPU_MEMORY, HOST_MEMORY = "Out of device memory.", "Out of host memory."
MORE_MEMORY = {
    GPU_MEMORY: "nvidia-smi shows whether another process holds some.",
    HOST_MEMORY: "Ask the queue for more (--mem), or lower num_workers.",
}
# By the class that was at work.
LESS_MEMORY = {
    "Dataset": "Preprocessing a case needs more than is free.",
    "_BaseDataLoaderIter": "A loader worker needs more than is free.",
    "Trainer": "Lower micro_batch_size, which changes no result; for Swin UNETR also set gradient_checkpointing. "
    "If one patch is too much, set ranks_per_patch for DynUNet, or lower patch_size or gpu_memory_gb.",
    "Evaluator": "Validating or predicting this case needs more than is free. Use a machine with more, "
    "or a model with a smaller patch_size.",
}

_COMPILER = r"InductorError|BackendCompilerFailed|TritonMissing|GPUTooOldForTriton|OutOfResources|triton configs"
_RANKS = r"gloo|nccl|^Dist\w*Error"
_EAGER = "pass --compile false."
# Whose error it must be, the line that tells the cause, and the remedy. The first that fits wins.
RULES = [
    (_COMPILER, "out of resource", f"A compiled kernel needs more than this GPU's cores have, so {_EAGER}"),
    (_COMPILER, "too old to be supported", f"Triton refuses this GPU, so {_EAGER}"),
    (_COMPILER, "working triton", f"Install the Triton that this torch requires, or {_EAGER}"),
    (_COMPILER, r"Python\.h", f"torch.compile needs Python's headers. Install them (python3-dev), or {_EAGER}"),
    (
        _COMPILER,
        r"C(\+\+)? compiler|InvalidCxxCompiler|CppCompileError|CalledProcessError",
        f"torch.compile needs a working compiler and Python's headers. Set CC and CXX, or load a module, or {_EAGER}",
    ),
    (
        _COMPILER,
        "No space left|quota exceeded|Permission denied|Read-only",
        f"Set TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR to a writable folder with room, or {_EAGER}",
    ),
    (_COMPILER, "", f"torch.compile failed, so {_EAGER}"),
    ("nccl", "Duplicate GPU", "Two ranks share a GPU. Give each its own, or pass --backend gloo."),
    (
        "nccl",
        "shared memory segment|/dev/shm",
        "NCCL cannot use /dev/shm. Enlarge it (docker run --shm-size 8g, or --ipc host), or pass --backend gloo.",
    ),
    (
        "nccl",
        "invalid device ordinal|nvmlDeviceGetHandleByPciBusId|peer access",
        "NCCL cannot reach a neighbour's GPU, which --gpus-per-task hides. Ask Slurm for --gpus-per-node instead, "
        "or set NCCL_P2P_DISABLE=1, or pass --backend gloo.",
    ),
    (
        "",
        "^OutOfMemoryError|CUDA out of memory|(CUDA error|Cuda failure).*out of memory|STATUS_ALLOC_FAILED",
        GPU_MEMORY,
    ),
    ("", "no kernel image", "This torch has no kernels for this GPU. Install a build that has."),
    ("", "driver.* (too old|insufficient)", "Install a torch build for an older CUDA, or update the driver."),
    (_RANKS, "EADDRINUSE|address already in use", "Another job holds the rendezvous port. Set MASTER_PORT to another."),
    (
        _RANKS,
        "Unable to find address for|no socket interface found",
        "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface of each node (see `ip address`), or unset them.",
    ),
    (
        _RANKS,
        r"connectFullMesh|Connect to \S+ failed|Connection (refused|timed out)|No route to host|Network is unreachable",
        f"The nodes cannot reach each other. {NETWORK_REMEDY}",
    ),
    ("nccl", "NET/(IB|OFI)", "The network between the GPUs failed. Try other nodes, or NCCL_IB_DISABLE=1."),
    (_RANKS, "Connection (closed|reset)|Broken pipe|Failed to recv|remote process exited", LOST_PEER),
    ("", r"NCCL error", NCCL_REMEDY),
    (
        "",
        "Too many open files|received 0 items of ancdata",
        "Raise the limit on open files (ulimit -n), or lower num_workers.",
    ),
    ("", r"can't allocate memory|Cannot allocate memory|^\w*(?<!OutOf)MemoryError:", HOST_MEMORY),
    ("", r"</torch_\w+>|workers are out of shared memory", SHARED_MEMORY),
    (
        "",
        r"DataLoader worker \(pid.*(signal: Killed|exited unexpectedly)",
        "If the system killed it for want of memory, ask for more (--mem) or lower num_workers. "
        "Otherwise --num_workers 0 shows the cause.",
    ),
    ("", r"DataLoader worker \(pid.*killed", "Pass --num_workers 0 to see where it crashes."),
]


def _at_work(chain: list[BaseException]) -> str:
    """Caching and validation run inside the trainer, so the innermost class counts."""
    frames = [frame for link in chain for frame, _ in traceback.walk_tb(link.__traceback__)]
    names = [base.__name__ for frame in frames for base in type(frame.f_locals.get("self")).__mro__]
    return next((name for name in reversed(names) if name in LESS_MEMORY), "")


def rewrite(error: BaseException, chain: list[BaseException]) -> str | None:
    """The error's first line, any later line that tells more, and the remedy. `chain` has the errors around it."""
    text = f"{type(error).__name__}: {str(error).strip()}"
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    for source, cause, remedy in RULES:
        telling = [line for line in lines if re.search(cause, line, re.I)]
        if telling and re.search(source, text, re.I):
            if remedy in MORE_MEMORY:
                remedy = " ".join(filter(None, (remedy, LESS_MEMORY.get(_at_work(chain)), MORE_MEMORY[remedy])))
            announced = [line for before, line in pairwise(lines) if before.endswith(("Last error:", "raised:"))]
            return "\n".join(dict.fromkeys([lines[0], *announced, telling[0], remedy]))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{lines[0]}\n{NO_SPACE}"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Correct its permissions, or choose another place."
    return None
