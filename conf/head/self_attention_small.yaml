# The Gluon article's sizes.
defaults:
  - self_attention
  - _self_

att_width: 10
rows: 5
