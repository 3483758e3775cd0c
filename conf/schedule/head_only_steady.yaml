# Larger batches give batch norm steadier statistics. On a strong encoder that is worth about as much as three heads averaged.
defaults:
  - head_only
  - _self_

lr: 0.003
batch_size: 64
epochs: 8
