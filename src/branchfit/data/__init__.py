"""From users' files to batches: one row reader, splits, caches and streams."""
