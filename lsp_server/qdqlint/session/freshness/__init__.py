"""What a run could have depended on, and whether any of it has changed since."""
