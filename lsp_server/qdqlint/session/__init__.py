"""A script's results over time: its runs, its cache, and what they mean for the text as it is now."""
