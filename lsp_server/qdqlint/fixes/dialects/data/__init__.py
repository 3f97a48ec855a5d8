"""Edits a config that is plain data, so that it says the new value with the fewest changes."""
