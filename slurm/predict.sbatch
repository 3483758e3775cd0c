#!/bin/bash
# One file's predictions, shared among all the ranks of a job or of an array. Submitting it again resumes it.
# usage: slurm/submit.sh [--array=1-8] [--nodes=N] slurm/predict.sbatch MODEL FILE --out OUT --shards DIR [OPTION]...
#SBATCH --job-name=branchfit-predict
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue

if [[ " $* " != *" --shards"[\ =]* ]]; then
  echo "error: without --shards DIR, every rank would predict the whole file: name a folder on a shared disk" >&2
  exit 2
fi
exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" branchfit predict "$@"
