"""Chooses a format for every layer: the least loss for a size, or the least size for a loss."""
