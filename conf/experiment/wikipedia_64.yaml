# @package _global_
# experiment=wikipedia in a quarter of the steps, for about 64 GPUs and the largest Wikipedias.
defaults:
  - wikipedia
  - _self_

schedule:
  batch_size: 4096
  lr: 0.005
