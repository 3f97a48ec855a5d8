"""One script on several ranks: how they wait for each other, fail together, and merge what they measured."""
