"""The run viewer: one page, whose data a server gives it or a file holds."""
