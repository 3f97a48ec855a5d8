"""Markdown tables, printed row by row."""

from __future__ import annotations


def heading(*columns: str) -> None:
    print()
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(str(each).replace("|", r"\|") for each in cells), "|", flush=True)


def verdict(result: str, is_met: bool) -> str:
    return result if is_met else f"{result}, **missed**"
