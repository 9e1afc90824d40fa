#!/usr/bin/env bash
# Trains on several nodes and GPUs. Near the time limit it saves, requeues itself and goes on.
#
#   sbatch scripts/train.sbatch RUN --config configs/data/md_agreement.yaml \
#       --config configs/method/shared_rater.yaml
#
# RUN must be a folder of its own on a shared file system. Do not name the job `bash` or
# `interactive`: Lightning then ignores SLURM.
#
#SBATCH --job-name=marginal-abuse
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

run="${1:?usage: sbatch scripts/train.sbatch RUN [options of fit]}"
shift

srun marginal-abuse fit --config configs/trainer/slurm.yaml \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --trainer.default_root_dir "$run" --resume "$@"
status=$?

# 138 is 128 + SIGUSR1: time was nearly up, and last.ckpt is saved. Slurm itself requeues after
# a preemption, and a job that was cancelled or failed should stay stopped.
if [[ $status -eq 138 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
