"""llm-compressor's `oneshot`."""

HOOKS: dict[str, str] = {}
