defaults:
  - /tokenizer_spec@_here_
