"""Learning from feedback: its store, the heads made from it, and the thread that refits them."""
