"""The adapter for libraries that change a module tree in place. To add one, start at `library.py`."""
