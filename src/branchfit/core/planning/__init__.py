"""What is settled before anything trains: the inputs, the encoder, and each head's rows and folds."""
