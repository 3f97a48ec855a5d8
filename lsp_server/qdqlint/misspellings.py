"""The end of an error message about a misspelled word."""

import difflib
from collections.abc import Iterable

SURELY_MEANT = 0.85
"""For a word that might just as well be right, and none of ours."""


def nearest(word: str, choices: Iterable[str], likeness: float = 0.4) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=likeness)), None)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    known = {choice.lower(): choice for choice in choices}
    found = nearest(word, known)
    return f"; did you mean `{known[found]}`?" if found else ""
