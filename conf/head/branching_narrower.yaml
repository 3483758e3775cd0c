# On states 1,024 wide, as a large transformer's are, this keeps the head's file under 100,000 bytes.
defaults:
  - branching
  - _self_

att: [16]
agg: [24, auto]
