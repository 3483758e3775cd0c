stage: classifier
data:
  source: sample
  language: null
  train: tags/project/labels.jsonl
  validation: null
  test: null
  unlabelled: null
  exclude: null
  text:
  - text
  label:
  - label
  classes:
    billing: ''
    shipping: ''
    quality: ''
    other: None of the rest
  group: null
  sample: null
  test_sample: null
  holdout: 0.1
  folds: always
  encoding: utf-8
  sheet: null
  format: null
  columns: null
pretrained: hf:hub-source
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
  kind: multi_label
  separators: ',;|'
layers:
  kind: last
  index: null
  cells: false
  standardise: true
head:
  kind: hybrid
  att:
  - 4
  agg:
  - 4
  - 3
  last_token: false
  att_dropout: 0.3
  agg_dropout: 0.4
  dropout: 0.1
  ngrams: 60
  class_names: true
schedule:
  name: head_only
  phases:
  - groups: 1
    epochs: null
    lr_scale: 1.0
  lr: 0.006
  epochs: 5.0
  batch_size: 24
  shape: one_cycle
  lr_decay: 2.6
  weight_decay: 0.1
  clip: null
  drop_mult: 1.25
  dropout:
    embedding: 0.05
    input: 0.4
    weight: 0.5
    hidden: 0.3
    output: 0.0
  window: 70
  activation_penalty: 2.0
  change_penalty: 1.0
  gist_weight: 0.0
  sampled_pieces: null
  label_smoothing: 0.1
  min_steps: auto
  like_lengths: false
  cache_states: true
  grad_tokens: 1400
  adapter: null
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
- mean_pool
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
out: tags/project/run
subfolder: false
overwrite: false
cache: cache
cache_limit_gb: 20.0
