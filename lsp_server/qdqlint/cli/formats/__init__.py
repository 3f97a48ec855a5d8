"""How the results of `check` are written."""
