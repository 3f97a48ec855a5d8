"""Keeps an edit of a shared helper from changing what other scripts get from it."""
