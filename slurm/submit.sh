#!/bin/bash
# sbatch with the settings in site.sh. Options given here win over those.
# usage: slurm/submit.sh [SBATCH_OPTION]... SCRIPT [ARGUMENT]...
set -eo pipefail
source "$(dirname "$0")/site.sh"

if ! command -v branchfit > /dev/null; then
  echo "error: the branchfit command is not on the PATH: activate its environment in $(dirname "$0")/site.sh" >&2
  exit 1
fi

# A job inherits the variables of a shell that srun opened, and would take itself for that step.
unset "${!SLURM_STEP@}" "${!SLURM_PTY_@}" "${!SLURM_SRUN_@}" "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_PER_@}"
unset SLURM_NTASKS SLURM_NPROCS

ranks=(--ntasks-per-node=1)
if ((GPUS_PER_NODE > 0)); then
  ranks=(--ntasks-per-node="$GPUS_PER_NODE" --gres="gpu:$GPUS_PER_NODE")
fi
exec sbatch --export=ALL "${ranks[@]}" --cpus-per-task="$CPUS_PER_RANK" "$@"
