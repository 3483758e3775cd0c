# Attention with one learned query, over the states themselves.
defaults:
  - branching
  - _self_

att: []
agg: []
