#!/bin/bash
# A pre-emptible run on two nodes of four GPUs:  sbatch configs/trainer/slurm.sbatch [MORE OPTIONS]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit python -m lm_lightning fit \
    --config configs/gpt.yaml --config configs/data/fineweb.yaml --config configs/trainer/ddp.yaml \
    --global_batch_size 512 --max_tokens 2e9 "$@"
status=$?

# 138 is 128 + SIGUSR1: the run has saved, two minutes before the time limit.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
