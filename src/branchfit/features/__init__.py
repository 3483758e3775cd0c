"""Token states, from an encoder, the cache or memory, and the one loop that turns them into logits."""
