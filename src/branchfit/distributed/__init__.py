"""Ranks: where they run, how they connect, and how they agree to stop."""
