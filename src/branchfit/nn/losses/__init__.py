"""The losses of a language model."""
