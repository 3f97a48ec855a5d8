"""Runs the stages of a lowering, compares each with the one before, and finds the layer at fault."""
