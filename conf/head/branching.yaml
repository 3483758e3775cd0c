defaults:
  - /branching_spec@_here_
