defaults:
  - /head_only_spec@_here_
