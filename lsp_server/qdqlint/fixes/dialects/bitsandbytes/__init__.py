"""Writes the configs and layers of bitsandbytes."""
