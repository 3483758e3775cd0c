"""The HTTP service and its page. A request flows app → service → requests → batcher → readers, and back."""
