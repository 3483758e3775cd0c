"""Each command's arguments, and what it prints."""
