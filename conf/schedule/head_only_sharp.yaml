# Where a word or two decide a short text's class, the default stops before attention has found them.
defaults:
  - head_only
  - _self_

lr: 0.02
min_steps: 600
