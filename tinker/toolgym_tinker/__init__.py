"""The Tinker API in both directions: a server over our backends, and a backend over any Tinker endpoint."""
