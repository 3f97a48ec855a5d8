"""Measures one conversion: chooses its batches, feeds them to `compare`, and fills in its figures."""
