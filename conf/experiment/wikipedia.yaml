# @package _global_
# The full-size AWD-LSTM on a whole Wikipedia, for about 8 GPUs. Set data.language. See docs/cluster.md.
defaults:
  - override /stage: pretrain
  - override /data: wikipedia
  - override /encoder: awd_lstm

tokenizer:
  sample_characters: 100000000
# With so much text the model underfits, so it needs little dropout or decay.
schedule:
  batch_size: 1024
  epochs: 2
  lr: 0.003
  weight_decay: 0.02
  drop_mult: 0.1
trainer:
  validations: 40
  checkpoint_seconds: 300
save:
  name: AWD-LSTM (Wikipedia)
