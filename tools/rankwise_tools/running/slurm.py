"""The commands under Slurm: leaving a step, and the jobs of `rankwise folds` as a job array."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

CORES_PER_RANK = 12
# A job's memory also bounds its page cache, which holds the cases, and a site's default is often small.
GIGABYTES_PER_CORE = 4
TEMPLATE = """\
#!/bin/bash
# Options given to sbatch, such as --partition and --time, win over these.
#SBATCH --job-name=rankwise-folds
#SBATCH --array=0-{last}{limit}
#SBATCH --nodes=1
#SBATCH --ntasks=1
{gpus}#SBATCH --cpus-per-task={cores}
#SBATCH --mem-per-cpu={memory}G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

names=({names})
cd {folder} || exit 1
{command} --job "${{names[$SLURM_ARRAY_TASK_ID]}}" &
job=$!

# Slurm warns this script alone before the time is up. The job then saves and exits with 75.
trap 'warned=1; kill -USR1 $job' USR1
trap 'kill -TERM $job' TERM
while kill -0 $job 2>/dev/null; do wait $job; done
wait $job
status=$?

if [ -n "$warned" ] && [ $status -ne 0 ]; then
    scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"
fi
exit $status
"""


def leave_the_job() -> None:
    """Make this process, and those that it starts, wait for no other rank that srun or torchrun has started."""
    for name in ("SLURM_PROCID", "RANK", "WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"):
        os.environ.pop(name, None)


def script(bundle: str, root: Path, names: Sequence[str], ranks: int, at_once: int | None, on_gpus: bool) -> str:
    command = [sys.executable, "-m", "rankwise_tools", "folds", bundle, "--output_dir", str(root)]
    return TEMPLATE.format(
        last=len(names) - 1,
        limit=f"%{at_once}" if at_once else "",
        gpus=f"#SBATCH --gpus-per-node={ranks}\n" if on_gpus else "",
        cores=CORES_PER_RANK * ranks,
        memory=GIGABYTES_PER_CORE,
        names=shlex.join(names),
        folder=shlex.quote(str(Path.cwd())),  # the options' paths may be relative
        command=shlex.join([*command, "--nproc", str(ranks)]),
    )
