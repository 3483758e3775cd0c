defaults:
  - /self_attention_spec@_here_
