"""The end of an error message about a misspelled word."""

import difflib
from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.4)
    return f"; did you mean `{nearest[0]}`?" if nearest else ""
