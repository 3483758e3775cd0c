defaults:
  - /layers_spec@_here_
