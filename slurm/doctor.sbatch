#!/bin/bash
# Checks a job's nodes, GPUs, network and disks, in about a minute.
# usage: slurm/submit.sh --nodes=N slurm/doctor.sbatch [KEY=VALUE]...
#SBATCH --job-name=branchfit-doctor
#SBATCH --output=%x-%j.out
#SBATCH --time=15
#SBATCH --requeue

exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" branchfit doctor "$@"
