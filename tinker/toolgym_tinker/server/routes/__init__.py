"""The API's routes, by subject. Each checks its request, and hands the work on."""
