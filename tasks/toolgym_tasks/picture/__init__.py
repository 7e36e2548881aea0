"""Generated pictures with exact answers."""
