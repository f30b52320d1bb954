"""What Slurm's variables say of this process. It needs no torch."""

import os
import re

# Slurm numbers the batch script and salloc's shell as steps from here up. They are not parallel tasks.
FIRST_SPECIAL_STEP = 2**32 - 16


def tasks() -> int:
    """How many processes srun has started together, if this is one of them. Otherwise 1."""
    env = os.environ
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID"))
    in_step = int(step) < FIRST_SPECIAL_STEP if step else "SLURM_STEP_NUM_TASKS" in env
    if not in_step or "SLURM_PROCID" not in env or _was_typed():
        return 1
    return int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))


def _was_typed() -> bool:
    """Whether the shell of `srun --pty bash` has started this process, for which the other tasks start none.

    That task leads its terminal's session, and only an interactive shell gives a command a process group of its own.
    """
    task = os.environ.get("SLURM_TASK_PID")
    return "SLURM_PTY_PORT" in os.environ and str(os.getsid(0)) == task != str(os.getpgid(0))


def tasks_a_node() -> int:
    return -(-tasks() // int(os.environ.get("SLURM_STEP_NUM_NODES", os.environ.get("SLURM_NNODES", 1))))


def first_host(nodelist: str) -> str:
    """`gpu[03-05,09],big1` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def rendezvous() -> dict[str, str]:
    """The step's first node, and a port that differs between the steps that may share it."""
    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    job_step = int(env.get("SLURM_JOB_ID", 0)) * 16 + int(env.get("SLURM_STEP_ID", 0))
    return {"MASTER_ADDR": first_host(nodes or "localhost"), "MASTER_PORT": str(15000 + job_step % 15000)}
