#!/bin/bash
# Trains across jobs that the queue cuts short. Usage:
#   sbatch examples/train.sbatch BUNDLE_FOLDER --dataset_dir DATA --output_dir RUN [more overrides]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=12
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

configs=$1/configs
shift
srun --kill-on-bad-exit=0 --wait=120 python -m monai.bundle run \
    --config_file "['$configs/train.json','$configs/multi_gpu_train.json']" "$@" &
step=$!

# Slurm warns this script alone. srun passes the signal to the ranks, which save and exit with 75.
trap 'kill -USR1 $step' USR1
while wait $step; status=$?; kill -0 $step 2>/dev/null; do :; done

if [ $status -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
