"""What differs between backends. A new one is a subclass of `Backend` and a line in `registry`."""
