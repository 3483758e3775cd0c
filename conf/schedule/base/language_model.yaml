# @package schedule
defaults:
  - /language_model_spec@_here_
  - _self_

batch_size: 64
clip: 1.0
dropout:
  embedding: 0.02
  input: 0.25
  weight: 0.2
  hidden: 0.15
  output: 0.1
