#!/bin/bash
# One trial of a sweep for each array task, on all the ranks that the task is given.
# usage: slurm/submit.sh --array=1-40%8 [--nodes=N] slurm/sweep.sbatch SWEEP [KEY=VALUE]...
# SWEEP is a .yaml file, yours or a shipped one such as head.yaml, which runs through Optuna.
# It can also be the ENTITY/PROJECT/ID that `wandb sweep` printed.
#SBATCH --job-name=branchfit-sweep
#SBATCH --output=%x-%A_%a.out
#SBATCH --open-mode=append
#SBATCH --requeue
# Three minutes before the time limit, the ranks save and the task goes back into the queue.
#SBATCH --signal=USR1@180
set -eu
sweep=${1:?give a sweep file, or the id of a W&B sweep}
shift

# Left over if plain sbatch was called in a shell that srun opened.
unset "${!SLURM_STEP@}"

# The trial is chosen once, here, and then starts its ranks. Under srun, each rank would get a trial of its own.
export BRANCHFIT_LAUNCHER="srun --kill-on-bad-exit=1 --cpus-per-task=${SLURM_CPUS_PER_TASK:-1}"

if [[ $sweep == *.yaml || $sweep == *.yml ]]; then
  exec branchfit sweep --trials 1 "$sweep" "$@"
fi

# An agent passes no arguments on to its trial, and exits 0 even if the trial fails.
for override in "$@"; do
  BRANCHFIT_OVERRIDES+=" '${override//\'/\'\\\'\'}'"
done
BRANCHFIT_STATUS_FILE=$(mktemp)
export BRANCHFIT_OVERRIDES BRANCHFIT_STATUS_FILE
trap 'rm -f "$BRANCHFIT_STATUS_FILE"' EXIT
echo 0 > "$BRANCHFIT_STATUS_FILE"
wandb agent --count 1 "$sweep"
exit "$(< "$BRANCHFIT_STATUS_FILE")"
