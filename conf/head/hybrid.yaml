defaults:
  - /hybrid_spec@_here_
