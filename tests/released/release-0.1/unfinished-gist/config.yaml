stage: finetune
data:
  source: null
  language: null
  train: ../format-1/rows.csv
  validation: null
  test: null
  unlabelled: null
  exclude: null
  text:
  - text
  label:
  - label
  group: null
  sample: null
  test_sample: null
  holdout: 0.1
  folds: auto
  encoding: utf-8
  sheet: null
  format: null
pretrained: ../format-1/lstm
encoder: null
tokenizer:
  vocab_size: null
  path: null
  sample_characters: 20000000
  prefix: null
direction: null
task:
  labels: []
  class_weights: null
  threshold: auto
  kind: single_label
  positive_label: null
layers:
  kind: last
  index: null
  cells: false
  standardise: true
head:
  kind: branching
  att:
  - 50
  agg:
  - 50
  - 10
  last_token: false
  att_dropout: 0.3
  agg_dropout: 0.4
  dropout: 0.1
schedule:
  name: finetune
  phases:
  - groups: 1
    epochs: 1.0
    lr_scale: 10.0
  - groups: all
    epochs: null
    lr_scale: 1.0
  lr: 0.02
  epochs: 10.0
  batch_size: 8
  shape: one_cycle
  lr_decay: 2.6
  weight_decay: 0.1
  clip: 1.0
  drop_mult: 0.0
  dropout:
    embedding: 0.02
    input: 0.25
    weight: 0.2
    hidden: 0.15
    output: 0.1
  window: 10
  activation_penalty: 2.0
  change_penalty: 1.0
  gist_weight: 3.0
  sampled_pieces: 100
  label_smoothing: 0.0
  min_steps: 0
  like_lengths: false
  cache_states: true
  grad_tokens: 1400
self_training:
  rounds: auto
  epochs: 1.5
  rows: 10000
  tolerance: 0.0
  teacher: null
imitation:
  teacher: null
  layer: null
  weight: 30.0
  rows: 20000
baselines:
- tfidf
trainer:
  accelerator: cpu
  devices: auto
  num_nodes: auto
  precision: fp32
  max_steps: 4
  max_time: null
  threads: null
  accumulate_grad_batches: 1
  token_budget: 16384
  validations: 2
  checkpoint_seconds: 120.0
logger:
  kind: csv
  project: null
  entity: null
  name: null
  offline: false
  private: false
  artifacts: true
save:
  name: null
  half: false
  encoder: true
  report: false
seed: 0
out: unfinished-gist
subfolder: false
overwrite: false
cache: cache
