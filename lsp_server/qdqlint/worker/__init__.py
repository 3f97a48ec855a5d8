"""The part that runs in the user's interpreter, and the only one that imports torch."""
