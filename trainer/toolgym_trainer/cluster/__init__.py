"""What runs on Ray. It is imported only once a recipe asks for it."""
