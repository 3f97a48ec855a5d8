"""The recipes of llm-compressor."""
