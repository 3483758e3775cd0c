"""Frozen LSTMs in 8-bit integers, on the CPU."""
