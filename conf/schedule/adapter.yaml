# Trains a low-rank adapter, and then a head on its states.
defaults:
  - head_only
  - /adapter_spec@adapter
  - _self_

name: adapter
