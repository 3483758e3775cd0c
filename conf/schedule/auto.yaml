# An adapter for one head on a transformer, where that is quick. Otherwise a head alone.
defaults:
  - adapter
  - _self_

name: auto
adapter:
  optional: true
