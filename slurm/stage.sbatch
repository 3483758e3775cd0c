#!/bin/bash
# One stage on any number of nodes.
# usage: slurm/submit.sh --nodes=N --time=HH:MM:SS slurm/stage.sbatch [KEY=VALUE]...
#SBATCH --job-name=branchfit
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
# Three minutes before the time limit, the ranks save and the job goes back into the queue.
#SBATCH --signal=USR1@180

# Some releases of Slurm do not pass the job's CPUs on to srun.
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" branchfit train "$@"
