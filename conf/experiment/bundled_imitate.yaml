# @package _global_
# The bundled encoder's third stage. data/encoder/README.md has the whole command.
defaults:
  - imitate

imitation:
  rows: 16000
save:
  name: bundled English AWD-LSTM (Wikipedia, film reviews, e5-small-v2)
  half: true
