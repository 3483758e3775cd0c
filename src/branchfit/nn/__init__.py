"""Plain torch modules. True in a mask means a real token, and padding is on the right."""
