"""Hydra composes the settings, and pydantic validates them once, at the door."""
