"""`branchfit doctor`: checks of a machine or a cluster, before a long job is spent on it."""
