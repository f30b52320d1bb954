#!/bin/bash
# Trains across jobs that the queue cuts short. Usage:
#   sbatch examples/train.sbatch BUNDLE_FOLDER --dataset_dir DATA --output_dir RUN [more overrides]
#
# GPUs beyond the global batch do not train. Two suit dynunet_ddp, which usually plans a batch of 2. Options given to
# sbatch win over those below, so add --ntasks-per-node 4 --gpus-per-node 4 for Swin UNETR's batch of 4, and also
# --nodes 4 for pre-training's 16. Avoid --gpus-per-task, which hides a node's other GPUs from NCCL.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=12
#SBATCH --mem-per-cpu=4G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

configs=$1/configs
shift
# Some Slurm releases give a step one core a task unless srun is told too.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=120 python -m monai.bundle run \
    --config_file "['$configs/train.json','$configs/multi_gpu_train.json']" "$@" &
step=$!

# Slurm warns this script alone. srun passes the signal to the ranks, which save and exit with 75.
trap 'kill -USR1 $step' USR1
while wait $step; status=$?; kill -0 $step 2>/dev/null; do :; done

if [ $status -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
