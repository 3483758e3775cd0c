defaults:
  - /multi_label_spec@_here_
