"""Fit a head in plain torch. Nothing here needs a run, a file, Lightning or Hydra."""
