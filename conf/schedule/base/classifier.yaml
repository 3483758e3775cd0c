# @package schedule
defaults:
  - /classifier_spec@_here_
  - _self_

lr: 0.02
