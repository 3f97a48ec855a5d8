"""A user's project in a temporary folder."""

import re
import shutil
import textwrap
from pathlib import Path

from qdqlint.session.cache import Cache
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.session import Session
from qdqlint.session.target import Target
from qdqlint.session.workers import RunCallbacks
from qdqlint.settings import Settings

CASES = Path(__file__).parent / "cases"
_MARKER = re.compile(r"# expect: ([\w-]+)(?: (\S+))?")


class Project:
    def __init__(self, folder, workers):
        self.root = folder.resolve() / "project"
        self.root.mkdir()
        self.cache = Cache(folder / "cache")
        self.workers = workers
        self.output = ""
        self.program = ("-m", "qdqlint")
        """Python's arguments for the `qdqlint` that goes with `workers`."""

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def replace(self, name, old, new):
        text = (self.root / name).read_text(encoding="utf-8")
        assert old in text
        self.write(name, text.replace(old, new))
        return self

    def copy(self, case):
        shutil.copytree(CASES / case, self.root, dirs_exist_ok=True)
        return self

    def session(self, script="quantize.py", **settings):
        # pytest names the current test in the environment, and a new environment takes a new worker.
        settings["env"] = {"PYTEST_CURRENT_TEST": "", **settings.get("env", {})}
        table = Settings().overridden(settings, "the test", self.root)
        return Session(Target.of_script(str(self.root / script)), table, self.workers, self.cache)

    def analyze(self, script="quantize.py", **settings):
        """Runs the script to its end, and keeps what it printed in `output`."""
        session, printed = self.session(script, **settings), []
        session.analyze(RunCallbacks(output=printed.append))
        self.output = "".join(printed)
        return session

    def run(self, script="quantize.py", **settings):
        """The one run of a script that must not fail."""
        report = report_of(self.analyze(script, **settings))
        assert report.failure is None, f"{report.failure}\n{self.output}"
        (run,) = report.conversions
        return run

    def printed_sqnr(self):
        return printed_sqnr(self.output)

    def check_markers(self, session):
        """Every `# expect: CODE [LAYER]` line has that diagnostic, and no other has a warning or an error."""
        found = diagnostics_of(session)
        expected = set()
        for path in self.root.rglob("*.py"):
            for line, text in enumerate(path.read_text(encoding="utf-8").split("\n"), 1):
                for code, layer in _MARKER.findall(text):
                    expected.add(place := (str(path), line, code))
                    here = [each for each in found if (each.path, each.line, each.code) == place]
                    assert here, f"{place} is missing from {found}\n{self.output}"
                    assert here[0].severity != "hint"
                    assert not layer or here[0].layers[:1] == [layer]
        serious = [each for each in found if each.severity in ("warning", "error")]
        assert [each for each in serious if (each.path, each.line, each.code) not in expected] == []


def report_of(session):
    return session.failed or session.record.report


def diagnostics_of(session):
    return DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk).diagnostics


def printed_sqnr(output):
    return float(re.findall(r"output SQNR (-?[\d.]+) dB", output)[-1])
