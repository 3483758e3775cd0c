"""`stage=classifier`."""
