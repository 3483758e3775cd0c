"""What runs behind the routes: the loaded heads, the queue and the batches."""
