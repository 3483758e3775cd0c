# @package _global_
defaults:
  - override /data: files
  - override /schedule: finetune

stage: finetune
