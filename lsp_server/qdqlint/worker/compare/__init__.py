"""Measures a float model against its quantized twin, whichever flow made it."""
