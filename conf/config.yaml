# docs/settings.md explains every key. A group lower in this list may override one above it.
defaults:
  - _self_
  - data: sample
  - tokenizer: sentencepiece
  - task: single_label
  - layers: last
  - head: branching
  - schedule: head_only
  - encoder: null
  - logger: csv
  - stage: classifier
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

pretrained: bundled
direction: null
baselines: [tfidf]
seed: 0
out: null
subfolder: false
overwrite: false
cache: ${oc.env:BRANCHFIT_CACHE,null}

data:
  source: null
  train: null
  validation: null
  test: null
  unlabelled: null
  exclude: null
  text: text
  label: label
  group: null
  sample: null
  test_sample: null
  holdout: 0.1
  folds: auto
  encoding: utf-8
  sheet: null
  format: null

self_training:
  rounds: auto
  epochs: 1.5
  rows: 10000
  tolerance: 0
  teacher: null

imitation:
  teacher: null
  layer: null
  weight: 30
  rows: 20000

trainer:
  accelerator: auto
  devices: auto
  num_nodes: auto
  precision: auto
  max_steps: null
  max_time: null
  threads: null
  accumulate_grad_batches: 1
  token_budget: 16384
  validations: 10
  checkpoint_seconds: 120

save:
  name: null
  half: false
  encoder: true
  report: true

# The run folder is BranchFiT's to make, so Hydra makes none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  help:
    template: |
      Usage: python train.py [KEY=VALUE]...   or   branchfit train [KEY=VALUE]...

      Groups:
      $APP_CONFIG_GROUPS
      Settings:
      $CONFIG
  job:
    chdir: false
