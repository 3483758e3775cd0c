defaults:
  - /regression_spec@_here_
