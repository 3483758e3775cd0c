# @package _global_
defaults:
  - bilstm
  - _self_

encoder:
  embedding: 50
  hidden: 50
