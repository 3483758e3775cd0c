defaults:
  - /concat_spec@_here_
