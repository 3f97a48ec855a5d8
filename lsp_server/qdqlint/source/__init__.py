"""The user's text: its ranges, how it moved since a run, and minimal edits of it."""
