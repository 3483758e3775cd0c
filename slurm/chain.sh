#!/bin/bash
# Submit stages so that each starts from the model of the one before, once that has finished.
# usage: slurm/chain.sh OUT [WORD]... [pretrain WORD...] [finetune WORD...] [classifier WORD...]
# A WORD is an sbatch option, written as --name=value, or a KEY=VALUE setting. Those before the first
# stage apply to all. Prints each stage and its job's id. Submitting the same chain again resumes it.
set -eo pipefail
here=$(dirname "$0")
words=("${@:2}")
out=$1

fail() {
  echo "error: $1" >&2
  exit 2
}

stages=()
for word in "${words[@]}"; do
  case $word in
    pretrain | finetune | classifier) stages+=("$word") ;;
    -* | *=*) ;;
    *) fail "'$word' is not a stage, a KEY=VALUE or a --name=value: check its spelling" ;;
  esac
done
[[ ${stages[*]} =~ ^(pretrain ?)?(finetune ?)?(classifier)?$ && ${#stages[@]} -gt 0 && $out != @(-*|pretrain|finetune|classifier) ]] ||
  fail "give a folder, then one or more of pretrain, finetune and classifier in this order, each with its settings"

# Fills `options` and `settings` for the stage $1, which follows the stage $2.
gather() {
  local word owner=$1
  options=("--job-name=branchfit-$1") settings=("stage=$1")
  for word in "${words[@]}"; do
    if [[ $word != -* && $word != *=* ]]; then
      owner=$word
    elif [[ $owner == "$1" && $word == -* ]]; then
      options+=("$word")
    elif [[ $owner == "$1" ]]; then
      settings+=("$word")
    fi
  done
  settings+=("out=$out/$1" ${2:+"pretrained=$out/$2"})
}

# A misspelt key should not wait for days of pretraining to come out.
source "$here/site.sh"
command -v branchfit > /dev/null || fail "the branchfit command is not on the PATH: activate it in $here/site.sh"
for stage in "${stages[@]}"; do
  gather "$stage"
  branchfit train "${settings[@]}" --cfg job > /dev/null
done

previous='' jobs=() after=()
for stage in "${stages[@]}"; do
  gather "$stage" "$previous"
  if ! job=$("$here/submit.sh" --parsable "${after[@]}" "${options[@]}" "$here/stage.sbatch" "${settings[@]}"); then
    ((${#jobs[@]} == 0)) || scancel "${jobs[@]}"
    fail "Slurm refused the $stage job, so no stage is queued: fix the cause above"
  fi
  job=${job%%;*}
  echo "$stage $job"
  previous=$stage jobs+=("$job") after=("--dependency=afterok:$job" --kill-on-invalid-dep=yes)
done
