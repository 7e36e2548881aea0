"""What writes the assistant's replies."""
