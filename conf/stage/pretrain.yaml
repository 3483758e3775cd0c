# @package _global_
defaults:
  - override /data: files
  - override /schedule: pretrain
  - override /encoder: awd_lstm_small

stage: pretrain
