#!/bin/bash
# A preemptible run on two nodes of four GPUs:  sbatch configs/trainer/slurm.sbatch [MORE OPTIONS]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit python -m lm_lightning fit \
    --config configs/gpt_124m.yaml --config configs/trainer/ddp.yaml "$@"
status=$?

# Two minutes before the time limit, SLURM sends SIGUSR1, and the run saves and exits with 138 (128 + SIGUSR1).
# srun can report 143 (128 + SIGTERM) instead, because it terminates the other ranks when the first one exits.
# A crash can also give 143, so after three restarts it counts only if this attempt lasted ten minutes.
if ((status == 138 || (status == 143 && (${SLURM_RESTART_COUNT:-0} < 3 || SECONDS > 600)))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
