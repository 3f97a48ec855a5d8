"""Runs the user's script, and sees what it constructs, calls, reads and writes."""

from qdqlint.worker.capture.listening import Listener, listener, paused, wrap_in_run
from qdqlint.worker.capture.run_state import state

__all__ = ["Listener", "listener", "paused", "state", "wrap_in_run"]
