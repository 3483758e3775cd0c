# The article's dropouts, for an encoder whose own dropout is on.
defaults:
  - branching
  - _self_

att_dropout: 0
agg_dropout: 0.2
