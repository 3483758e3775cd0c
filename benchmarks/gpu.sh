#!/bin/bash
# All that needs a GPU. By default it runs the doctor, the CUDA tests and the benchmarks, with no network and no data.
# usage: benchmarks/gpu.sh RESULTS [--rehearse] [doctor] [tests] [benchmarks] [throughput] [speed] [recipes] [KEY=VALUE]...
# --rehearse runs the first three on the CPU, where the CUDA tests skip. RESULTS gets a log for each part.
# The last three need the variable DATA, a folder with wiki_en/train.parquet and imdb/{train,unsupervised,test}.parquet.
# speed needs PEERS, the python of peers_env.sh. The settings go to the runs of throughput and recipes.
# Where the hub is out of reach, recipes needs TEACHER=hf:FOLDER, a copy of intfloat/e5-small-v2.
set -uo pipefail
if (($# < 1)); then
  sed -n 's/^# usage/usage/p' "$0" >&2
  exit 2
fi
mkdir -p "$1" && results=$(realpath "$1") && data=$(realpath "${DATA:-.}") && cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
python=${PYTHON:-python3}

parts=() settings=(trainer.accelerator=gpu) device=cuda size=()
for word in "${@:2}"; do
  case $word in
    doctor | tests | benchmarks) parts+=("$word") ;;
    throughput | speed | recipes) : "${DATA:?$word needs it}" && parts+=("$word") ;;
    --rehearse) device=cpu size=(--small) ;;
    *=*) settings+=("$word") ;;
    *) echo "error: '$word' is not a part, --rehearse or a KEY=VALUE: run this with no argument" >&2 && exit 2 ;;
  esac
done
((${#parts[@]})) || parts=(doctor tests benchmarks)

doctor() {
  HF_HUB_OFFLINE=1 "$python" -m branchfit doctor "trainer.accelerator=$device" "out=$results"
}

benchmarks() {
  "$python" -m benchmarks device --device "$device" "${size[@]}"
}

tests() {
  # With no GPU the tests would all skip, and so pass.
  "$python" -c "import torch; print(torch.__version__, torch.ones(1, device='$device').device)" &&
    "$python" -m pytest -q --tb=short --dist load tests/distributed/test_cuda.py
}

# A GPU's share of a step is 128 streams under experiment=wikipedia, and 64 under experiment=wikipedia_64.
throughput() {
  for streams in 128 64; do
    echo "The full-size AWD-LSTM, $streams streams"
    "$python" -m benchmarks ranks "$data" --ranks 1 --steps 200 encoder=awd_lstm schedule.drop_mult=0.1 \
      "schedule.batch_size=$streams" "${settings[@]}" || return
  done
}

speed() {
  "$python" -m benchmarks beside_fastai "$data" "${PEERS:-$python}" --device cuda --rounds 1 --whole \
    --only language_model head_only
}

# Running this again resumes it.
recipes() {
  local train=("$python" train.py trainer.devices=1 overwrite=true)
  "${train[@]}" experiment=bundled_pretrain "data.train=$data/wiki_en/train.parquet" out=runs/gpu/pretrain \
    "${settings[@]}" &&
    "${train[@]}" experiment=bundled_finetune pretrained=runs/gpu/pretrain out=runs/gpu/finetune \
      "data.train=$data/imdb/train.parquet" "data.unlabelled=$data/imdb/unsupervised.parquet" \
      "data.exclude=$data/imdb/test.parquet" "${settings[@]}" &&
    "${train[@]}" experiment=bundled_imitate pretrained=runs/gpu/finetune out=runs/gpu/imitate \
      "data.train=$data/imdb/unsupervised.parquet" "data.exclude=$data/imdb/test.parquet" \
      "imitation.teacher=${TEACHER:-hf:intfloat/e5-small-v2}" "${settings[@]}" &&
    tar -czf "$results/encoder.tar.gz" -C runs/gpu/imitate model config.yaml metrics.json history.csv
}

status=0 summary=()
for part in "${parts[@]}"; do
  started=$SECONDS outcome=passed
  "$part" 2>&1 | tee "$results/$part.log" || outcome=FAILED status=1
  summary+=("$part: $outcome in $((SECONDS - started)) s")
done
printf '%s\n' "${summary[@]}"
exit $status
