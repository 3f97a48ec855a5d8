"""A report's findings and layers, placed on the text as it is now."""
