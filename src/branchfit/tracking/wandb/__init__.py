"""Weights & Biases. It is imported only by a run that logs to it."""
