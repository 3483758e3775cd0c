"""Labelling with a model in the loop: which rows to label next, which labels to doubt, and the page."""
