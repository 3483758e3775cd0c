# @package _global_
# The bundled encoder's second stage. data/encoder/README.md has the whole command.
defaults:
  - override /stage: finetune

data:
  holdout: 0.005
# A vocabulary of the domain's own, in which the words of opinion are single pieces.
tokenizer:
  vocab_size: 8000
# The domain has more text than the first stage had, so every layer trains at the full rate.
schedule:
  lr: 0.006
  lr_decay: 1
  epochs: 0.99
  shape: slanted_triangular
  weight_decay: 0.02
  drop_mult: 0.1
  sampled_pieces: 1200
  gist_weight: 3
  phases:
    - {groups: 1, epochs: 0.01, lr_scale: 2}
    - {groups: all}
trainer:
  max_steps: 3200
  validations: 4
save:
  name: bundled English AWD-LSTM (Wikipedia, film reviews)
  half: true
