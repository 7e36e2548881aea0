"""Chat messages: their shape, their spaces, and the tool calls inside them."""
