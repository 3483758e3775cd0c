# @package _global_
# What `branchfit fit` runs. docs/fit.md explains it.
defaults:
  - override /head: hybrid
  - override /schedule: auto

pretrained: auto
baselines: [tfidf, mean_pool]
data:
  folds: always
