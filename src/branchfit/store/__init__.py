"""The saved formats: safetensors, JSON and the tokenizer. Loading runs no code from them."""
