#!/usr/bin/env bash
# Train the small language models that directions.yaml and domain.yaml compare, into runs/models:
#
#   sweeps/comparisons/language_models.sh GENERAL DOMAIN TEST [OVERRIDE...]
#
# They follow the bundled encoder's recipe, for fewer steps. Texts that also stand in TEST are left out of DOMAIN.
# Run it again to resume.
set -euo pipefail

if [ $# -lt 3 ]; then
    echo "usage: $0 GENERAL DOMAIN TEST [OVERRIDE...]" >&2
    exit 2
fi
general=$1 domain=$2 test=$3 models=runs/models
shift 3
general_steps=${GENERAL_STEPS:-200} domain_steps=${DOMAIN_STEPS:-500}

pretrain() { branchfit train experiment=bundled_pretrain "data.train=$general" trainer.max_steps="$general_steps" "$@"; }
finetune() {
    branchfit train experiment=bundled_finetune "data.train=$domain" "data.exclude=$test" save.name=null \
        trainer.max_steps="$domain_steps" "$@"
}

pretrain out=$models/general-forward "$@"
finetune out=$models/domain-forward pretrained=$models/general-forward "$@"
pretrain out=$models/general-backward direction=backward tokenizer.path=$models/general-forward "$@"
finetune out=$models/domain-backward pretrained=$models/general-backward \
    tokenizer.vocab_size=null tokenizer.path=$models/domain-forward "$@"
# The same second stage, so that only its text differs, and with that the vocabulary.
finetune out=$models/general-longer pretrained=$models/general-forward "data.train=$general" "$@"
