defaults:
  - /logger_spec@_here_
  - _self_

kind: wandb
