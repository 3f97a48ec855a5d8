"""Runs the script as it is, and watches what it builds, reads, writes and calls."""
