"""Models from the Hugging Face hub, turned into an encoder's folder."""
