"""What a worker answered to one request, as a file that does not depend on the machine."""

import base64
import dataclasses
import difflib
import json
import os
import re
import sysconfig
from pathlib import Path

from qdqlint.report.messages import Request, Results, RunMetadata
from qdqlint.report.serialization import from_plain
from qdqlint.report.stamps import digest

FOLDER = Path(__file__).with_name("runs")
_CASES = Path(__file__).parents[1] / "cases"
_SITE = os.path.realpath(sysconfig.get_path("purelib"))
_ANSWER_DEPENDS_ON = (
    *("script", "cwd", "project", "module", "args"),
    *("measuring", "depth", "until", "stop_at", "is_protected"),
)
_NOT_THE_SCRIPTS = re.compile(
    r"""
    ^<site-packages>\S+:\d+:\ \w*Warning:\ (.*\n)+?\ \ \S.*\n  # a library's warning, with its line of code
    | ^[IWE]\d{4}\ \d\d:.*\n  # a line of torch's log
    | ^Traceback\ (.*\n)*
    """,
    re.MULTILINE | re.VERBOSE,
)
_DIGITS = 5
_WIDTH = 480
"""Room for a candidate with its qparams, so that each has one line."""


@dataclasses.dataclass(frozen=True)
class Recording:
    """All fields are JSON, with `<project>` and `<site-packages>` for those folders."""

    case: str
    """The folder in `tests/cases` that is most like the files that ran."""
    changes: dict
    """For each file that ran, the lines of a diff from the case's file of that name."""
    request: dict
    output: list
    results: dict

    @staticmethod
    def of(request, results, output):
        """Leaves out what tells of the machine: times, stamps, tracebacks and the libraries' warnings."""
        root, report = request.project, results.report
        sources = {os.path.relpath(path, root): text for path, text in sorted(report.sources.items())}
        diffs = {
            case: {name: _diff(_text_in(case, name), text) for name, text in sources.items()}
            for case in ("", *sorted(os.listdir(_CASES)))
        }
        case = min(diffs, key=lambda each: sum(map(len, diffs[each].values())))
        failure = report.failure and dataclasses.replace(report.failure, traceback="")
        kept = Results(
            dataclasses.replace(report, sources={}, failure=failure),
            RunMetadata(milestone=dataclasses.replace(results.metadata.milestone, elapsed_s=0.0)),
            results.final,
        )
        lines = _NOT_THE_SCRIPTS.sub("", _stored(output, root)).splitlines()
        return Recording(case, diffs[case], _question(request), lines, _stored(kept, root))

    @staticmethod
    def read(path):
        return Recording(**json.loads(path.read_text(encoding="utf-8")))

    def write(self):
        name = digest(json.dumps([self.changes, self.request]))[:8]
        path = FOLDER / (self.case or "other") / f"{self.request.get('depth', 'candidates')}-{name}.json"
        fields = (
            f' "{name}": {_laid_out(value, 1, _WIDTH if name in ("request", "results") else 0)}'
            for name, value in vars(self).items()
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another process may be reading the folder.
        (partial := path.with_suffix(f".{os.getpid()}")).write_text(
            "{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8"
        )
        partial.replace(path)

    def sources(self, root):
        """The text of each file that ran, by its path in a project at `root`."""
        return {
            os.path.join(root, name): _patched(_text_in(self.case, name), diff)
            for name, diff in self.changes.items()
        }

    def answers(self, request):
        def text_of(path):
            on_disk = os.path.isfile(path) and Path(path).read_text(encoding="utf-8")
            return request.edited_sources.get(path, on_disk)

        return self.request == _question(request) and all(
            text_of(path) == text for path, text in self.sources(request.project).items()
        )

    def request_in(self, root):
        return from_plain(Request, _restored(self.request, root))

    def results_in(self, root):
        results = from_plain(Results, _restored(self.results, root))
        report = dataclasses.replace(results.report, sources=self.sources(root))
        return dataclasses.replace(results, report=report)

    def output_in(self, root):
        return "".join(f"{line}\n" for line in _restored(self.output, root))


def _question(request):
    asked = Request(**{name: getattr(request, name) for name in _ANSWER_DEPENDS_ON})
    return _stored(asked, request.project)


def _stored(value, root):
    """As JSON, without the fields that have their default."""
    match value:
        case str():
            return value.replace(root, "<project>").replace(_SITE, "<site-packages>")
        case float():
            return float(f"{value:.{_DIGITS}g}")
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case tuple():
            return [_stored(each, root) for each in value]
        case dict():
            return {_stored(key, root): _stored(each, root) for key, each in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    return {
        field.name: _stored(getattr(value, field.name), root)
        for field in dataclasses.fields(value)
        if getattr(value, field.name) != _default_of(field)
    }


def _default_of(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _restored(data, root):
    match data:
        case str():
            return data.replace("<project>", root).replace("<site-packages>", _SITE)
        case {"base64": text}:
            return base64.b64decode(text)
        case list():
            return [_restored(each, root) for each in data]
        case dict():
            return {_restored(key, root): _restored(each, root) for key, each in data.items()}
    return data


def _laid_out(data, depth, width):
    """JSON in which whatever fits `width` stays on one line."""
    line = json.dumps(data, ensure_ascii=False)
    if len(line) <= width or not data or not isinstance(data, list | dict):
        return line
    if isinstance(data, list):
        items = [_laid_out(each, depth + 1, width) for each in data]
    else:
        items = [f"{json.dumps(key)}: {_laid_out(each, depth + 1, width)}" for key, each in data.items()]
    indent = "\n" + " " * depth
    return line[0] + ",".join(f"{indent} {item}" for item in items) + indent + line[-1]


def _text_in(case, name):
    path = _CASES / case / name
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def _diff(before, after):
    return list(difflib.unified_diff(before.split("\n"), after.split("\n"), n=0, lineterm=""))[2:]


def _patched(before, diff):
    lines, at = before.split("\n"), 0
    for line in diff:
        if hunk := re.match(r"@@ \S+ \+(\d+)(,0)?", line):
            at = int(hunk[1]) - (not hunk[2])  # An empty range names the line before it.
        elif line.startswith("-"):
            del lines[at : at + 1]
        else:
            lines.insert(at, line[1:])
            at += 1
    return "\n".join(lines)
