# On a strong encoder, larger batches at a lower rate are worth about as much as three heads averaged.
defaults:
  - head_only
  - _self_

lr: 0.003
batch_size: 64
epochs: 8
