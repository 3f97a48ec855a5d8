"""Writes repairs: a few lines in the user's script, and `qdq_repairs.py` beside it."""
