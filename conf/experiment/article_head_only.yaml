# @package _global_
# The article's head-only recipe: the frozen encoder runs at every step, with its dropout on.
defaults:
  - override /head: branching_article

data:
  holdout: 0
schedule:
  cache_states: false
  lr: 0.02
  epochs: 20
  min_steps: 0
  like_lengths: true
