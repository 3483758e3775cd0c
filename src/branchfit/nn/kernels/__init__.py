"""Faster forms of the same arithmetic, for a CPU."""
