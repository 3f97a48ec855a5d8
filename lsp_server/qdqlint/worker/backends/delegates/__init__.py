"""What differs between backends. A new one is a file with a `Backend`, and a line in `registry`."""
