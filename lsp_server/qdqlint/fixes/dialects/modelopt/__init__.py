"""Writes fixes for NVIDIA's Model Optimizer."""
