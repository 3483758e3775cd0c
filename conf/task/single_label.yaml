defaults:
  - /single_label_spec@_here_
