"""What a page is made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.fixing.choices import Choice
from qdqlint.session.record import Record


@dataclass(frozen=True)
class Subject:
    """One script's last results, with what has happened since and what can be done about them."""

    view: DiagnosisView
    record: Record | None = None
    stale: str | None = None
    """Why the results may no longer hold."""
    failure: DiagnosisView | None = None
    """Of the run whose failure is shown, if it has one. That may be another run than the one of `view`."""
    choices: Sequence[Sequence[Choice]] = ()
    """For each conversion."""
    uri: str | None = None
    """The script's, as the editor knows it."""
    fix_command: Callable[..., str] | None = None
    """Makes the command line of `qdqlint fix` with these further arguments."""
