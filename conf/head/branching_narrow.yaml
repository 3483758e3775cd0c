# On states 768 wide, as a base-size transformer's are, this keeps the head's file under 100,000 bytes.
defaults:
  - branching
  - _self_

att: [24]
agg: [32, auto]
