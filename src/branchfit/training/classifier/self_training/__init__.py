"""`stage=classifier` with unlabelled text."""
