"""A run's identity, folder, history and outcome."""
