#!/bin/bash
# A comparison, shared among an array's tasks. Each takes the next free run, and the last to end has the whole table.
# usage: slurm/submit.sh --array=1-8 --ntasks-per-node=1 slurm/compare.sbatch COMPARISON.yaml [KEY=VALUE]...
#SBATCH --job-name=branchfit-compare
#SBATCH --output=%x-%A_%a.out
#SBATCH --open-mode=append
#SBATCH --requeue
# Three minutes before the time limit, the run saves and the task goes back into the queue.
#SBATCH --signal=B:USR1@180

# Left over if plain sbatch was called in a shell that srun opened.
unset "${!SLURM_STEP@}"

exec branchfit compare "$@"
