"""`branchfit sweep`, and the trials of a W&B agent."""
