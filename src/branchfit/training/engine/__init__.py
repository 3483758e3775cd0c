"""The Lightning loop that every stage trains in, with its checkpoints."""
