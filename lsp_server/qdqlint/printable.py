"""The user's names, where they are shown as plain text."""

import re

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with Python's escapes for whatever would end it, steer a terminal or turn it around."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
