"""`branchfit compare`: configurations on the same samples."""
