"""Loaded models. Nothing here imports Lightning, Hydra, `datasets` or W&B."""
