# Of 12. The layers above it are not run.
defaults:
  - last
  - _self_

index: 10
