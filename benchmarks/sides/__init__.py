"""The sides of a comparison, each of which runs in a process of its own, and a peer in its own environment."""
