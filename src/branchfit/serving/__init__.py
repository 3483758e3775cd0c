"""The HTTP service and its page. A request flows app → service → questions → batcher → readers, and back."""
