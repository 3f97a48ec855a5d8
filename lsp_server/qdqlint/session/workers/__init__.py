"""Worker processes as their parent sees them: starting one, following a run in it, and ending it."""

from qdqlint.session.workers.monitor import CancelledError, RunCallbacks
from qdqlint.session.workers.pool import Workers

__all__ = ["CancelledError", "RunCallbacks", "Workers"]
