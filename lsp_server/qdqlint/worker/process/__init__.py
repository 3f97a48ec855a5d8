"""The processes that a run lives in: how they start, fork, are held to their limits, and end."""
