"""What the flows without a graph share: two module trees, paired by name and watched through hooks."""
