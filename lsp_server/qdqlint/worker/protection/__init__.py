"""Keeps a run that qdqlint starts from changing any file of the user's.

`redirect` sends the writes that Python makes to an `overlay`, and `kernel` has the system refuse all others.
Where the system cannot, an `allowlist` holds the run to what the user's own run was seen to do without harm.
"""
