"""`textDocument/publishDiagnostics`, to every file that a finding sits in, open or not."""

from __future__ import annotations

import asyncio
import gc
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from weakref import WeakSet

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from qdqlint.printable import printable
from qdqlint.report import Location
from qdqlint.rules.finding import Finding
from qdqlint.server.documents import Documents
from qdqlint.server.protocol import send_json
from qdqlint.server.scripts import Script
from qdqlint.session.diagnostics.diagnosis import Diagnosis, Diagnostic
from qdqlint.session.diagnostics.view import DiagnosisView

_SLICE_S = 0.001
_PAUSE_S = 0.001
_TYPING_S = 0.05
_FEW = 20
"""So many diagnostics are published at once, ahead of the next answer."""
_MANY_LAYERS = 500
_MOST_RELATED = 3
"""VS Code lists them above the hover, where more would push the fix out of sight."""
_TABLES = (
    *("layers_by_location", "layers_by_definition", "modules_by_definition", "modules_by_class"),
    *("findings_by_line", "flagged_layers", "serious_by_layer", "mistakes", "estimators", "wiping_layers"),
)


class DiagnosticPublisher:
    """Sends diagnostics in short slices of work, so that hundreds of them never hold up an answer."""

    def __init__(
        self, server: LanguageServer, documents: Documents, unstructure: Callable[[object], object]
    ) -> None:
        self._server = server
        self._documents = documents
        self._unstructure = unstructure
        self._published: dict[str, list[str]] = {}
        self._next_slice: asyncio.TimerHandle | None = None
        self._precomputed: WeakSet[Diagnosis] = WeakSet()

    def publish(self, scripts: Sequence[Script], then: Callable[[], None], is_typing: bool) -> None:
        """Replaces a publication that is under way. While the user types, a long one is put off."""
        if self._next_slice:
            self._next_slice.cancel()
        diagnoses = (script.view.diagnosis for script in scripts)
        is_long = sum(len(it.findings_by_place) + len(it.outline_diagnostics) for it in diagnoses) > _FEW
        steps = self._steps(scripts, then)

        def work() -> None:
            end = time.perf_counter() + _SLICE_S
            for _ in steps:
                if is_long and time.perf_counter() > end:
                    self._next_slice = asyncio.get_running_loop().call_later(_PAUSE_S, work)
                    return

        if is_typing and is_long:
            self._next_slice = asyncio.get_running_loop().call_later(_TYPING_S, work)
        else:
            work()

    def _steps(self, scripts: Sequence[Script], then: Callable[[], None]) -> Iterator[None]:
        by_path: dict[str, list[str]] = defaultdict(list)
        for script in scripts:
            if script.session.record or script.session.failed:
                by_path.setdefault(script.path, [])
            yield from script.view.place_diagnostics()
            for view, each, remark in self._shown(script):
                origin = f" [{script.name}]" * (sum(other.uses(each.path) for other in scripts) > 1)
                diagnostic = to_lsp(each, view, self._documents, origin + remark)
                by_path[each.path].append(json.dumps(self._unstructure(diagnostic)))
                yield
        found = {uri: each for path, each in by_path.items() for uri in self._documents.uris(path)}
        for uri in {**self._published, **found}:
            if self._published.get(uri) != found.setdefault(uri, []):
                self._send(uri, found[uri])
        self._published = found
        then()
        for script in scripts:
            yield from self._precompute(script.view.diagnosis)

    def _precompute(self, diagnosis: Diagnosis) -> Iterator[None]:
        """Prepares large results for the first hover."""
        layers = sum(len(each.layers) for each in diagnosis.report.conversions)
        if layers < _MANY_LAYERS or diagnosis in self._precomputed:
            return
        for table in _TABLES:
            getattr(diagnosis, table)
            yield
        # A full collection would walk every layer and syntax node, at a moment when the user is typing.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._precomputed.add(diagnosis)

    def _send(self, uri: str, diagnostics: Sequence[str]) -> None:
        """pygls would encode them all in one go."""
        params = f'{{"uri": {json.dumps(uri)}, "diagnostics": [{", ".join(diagnostics)}]}}'
        method = types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS
        send_json(self._server.protocol, f'{{"jsonrpc": "2.0", "method": "{method}", "params": {params}}}')

    def _shown(self, script: Script) -> list[tuple[DiagnosisView, Diagnostic, str]]:
        """The last run's failure and the last results, each with a remark for its message."""
        view, failure = script.view, script.failure_view
        latest = [(failure, each, "") for each in failure.diagnostics] if failure else []
        is_outdated = failure or script.run_is_due
        earlier = [each for each in view.diagnostics if not (is_outdated and each.code == "script-error")]
        # An outline repeats the findings of its model's line, so it has them only while it is open.
        for path in filter(self._documents.is_open, view.diagnosis.outlines):
            earlier += view.diagnostics_in(path)
        stale = f" (stale: {script.staleness})" if script.staleness else ""
        return latest + [(view, each, stale) for each in earlier]


def to_lsp(
    diagnostic: Diagnostic, view: DiagnosisView, documents: Documents, remark: str = ""
) -> types.Diagnostic:
    cause = f"\ncause: {printable(diagnostic.cause.text)}" if diagnostic.cause else ""
    return types.Diagnostic(
        documents.range(view.source(diagnostic.path), diagnostic.span),
        printable(diagnostic.message + remark) + cause,
        types.DiagnosticSeverity[diagnostic.severity.capitalize()],
        diagnostic.code,
        source="qdqlint",
        related_information=list(islice(_related(diagnostic, view, documents), _MOST_RELATED)) or None,
    )


def _related(
    diagnostic: Diagnostic, view: DiagnosisView, documents: Documents
) -> Iterator[types.DiagnosticRelatedInformation]:
    for location, message in _related_places(diagnostic.findings[0], view):
        span = location and view.span(location)
        if location and span and (location.path, span.start.line) != (diagnostic.path, diagnostic.line):
            there = documents.location(location.path, view.source(location.path), span)
            yield types.DiagnosticRelatedInformation(there, printable(message))


def _related_places(finding: Finding, view: DiagnosisView) -> Iterator[tuple[Location | None, str]]:
    if finding.conversion_index is None:
        return
    conversion = view.report.conversions[finding.conversion_index]
    if name := finding.suggestion:
        definitions = (each.definition for each in conversion.tree if each.name == name)
        yield next(definitions, None), f"{name} is defined here"
    elif layer := view.diagnosis.layer(finding.conversion_index, finding.layer):
        yield layer.definition, f"{layer.fqn} is defined here"
        yield (
            view.diagnosis.outline_location(finding.conversion_index, layer.fqn),
            "its line in the model's outline",
        )
        if layer.quantized and layer.override is not None:
            yield conversion.overrides[layer.override].location, "its config is set here"
        yield layer.library_definition, f"{layer.fqn} is built here"
        yield from ((call, f"{layer.fqn} is called here") for call in layer.calls)
