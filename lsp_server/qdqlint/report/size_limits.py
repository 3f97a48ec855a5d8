"""The most that qdqlint takes on. Each is far above what real projects bring, and is refused at once."""

MOST_LAYERS = 50_000
"""Layers in one model."""
MOST_MESSAGE_BYTES = 512 << 20
"""One message between a worker and its session, and so one report. A layer takes about 5 KB."""
MOST_SOURCE_BYTES = 8 << 20
"""One Python file of the user's."""


def too_large(what: str, size: int, most: int) -> str:
    return f"{what} has {size / (1 << 20):,.1f} MB, and qdqlint takes at most {most / (1 << 20):,g} MB."
