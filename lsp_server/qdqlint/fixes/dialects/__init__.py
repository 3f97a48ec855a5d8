"""How each library's config is written in Python. A dialect is one module, and one line in `registry.py`."""
