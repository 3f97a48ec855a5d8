"""Trials of edits, and what is made of them: the offers of `check` and the editor, and `fix`."""
