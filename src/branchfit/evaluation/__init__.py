"""Scores, their intervals, and the baselines that stand beside them."""
