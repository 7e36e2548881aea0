"""Function calling: each row brings its tools, and the model's calls are its answer."""
