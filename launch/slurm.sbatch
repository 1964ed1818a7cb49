#!/bin/bash
# Trains on a Slurm cluster, one task per GPU, and requeues itself until the run is finished.
#
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --time 24:00:00 slurm.sbatch model=llama3_8b run.dir=...
#
# Submit it from the environment that has shardline. Slurm may send the signal a minute early, and the job must finish a
# step and a save after it: for more time, add --signal USR1@SECONDS.
#SBATCH --job-name shardline
#SBATCH --requeue
#SBATCH --signal USR1@300
#SBATCH --open-mode append
set -u

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export LOCAL_WORLD_SIZE=${SLURM_NTASKS_PER_NODE:?give sbatch --ntasks-per-node, the number of ranks on each machine}

# Each task is a rank, with no torchrun between: that would kill it 30 seconds after the signal, even during its save.
srun --kill-on-bad-exit --distribution block bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    exec python -P -m shardline.train "$@"' shardline "$@"
code=$?

if [ "$code" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
