"""Where a run's numbers go while it trains. Only rank 0 has trackers."""
