"""The Hugging Face hub: its models turned into an encoder's folder, and ours pushed to it and fetched again."""
