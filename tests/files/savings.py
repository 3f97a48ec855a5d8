"""One script, in the ways that people save it, with stored results so that nothing imports torch."""

import dataclasses
import itertools
import time
from dataclasses import dataclass

from qdqlint.report.messages import RunMetadata
from qdqlint.session.record import Conditions, Record
from tests.fixes.dialects import CONFIGS, report_for

SCRIPT = """\
größe = "🙂"; net.über = Conv2d()
def build():
    net.head = Linear()
    return "é🙂" and X86InductorQuantizer().set_global(config)
maß = "🙂"; prepare_pt2e(net, build())  # ünïcode
"""
UNDERLINED = "net.über"
RULE = '.set_module_name_qconfig("conv", None)'
FIXED = SCRIPT.replace("build())", f"build(){RULE})")
TITLE = "Keep conv in float"


@dataclass(frozen=True)
class Saving:
    encoding: str = "utf-8"
    newlines: tuple[str, ...] = ("\n",)
    header: str = ""
    indent: str = "    "
    last_newline: bool = True
    name: str = "quantize.py"

    def text(self, script):
        text = (self.header + script.replace("    ", self.indent)).removesuffix(
            "\n" * (not self.last_newline)
        )
        *lines, last = text.encode(self.encoding, "replace").decode(self.encoding).split("\n")
        return "".join(map(str.__add__, lines, itertools.cycle(self.newlines))) + last

    def data(self, script):
        return self.text(script).encode(self.encoding)


LATIN_1 = "# -*- coding: latin-1 -*-\n"
SAVINGS = {
    "plain": Saving(),
    "crlf": Saving(newlines=("\r\n",)),
    "cr": Saving(newlines=("\r",)),
    "mixed": Saving(newlines=("\r\n", "\n", "\r")),
    "bom": Saving("utf-8-sig"),
    "tabs": Saving(indent="\t"),
    "form feeds": Saving(header="\f\n# a\fb\x1c\x85\u2028c\n\f"),
    "latin-1": Saving("latin-1", header=LATIN_1),
    "latin-1 and cr": Saving("latin-1", ("\r",), f"#!/usr/bin/env python\n{LATIN_1}"),
    "no last newline": Saving(last_newline=False),
    "odd path": Saving(name='my models/100%25 größe #1?;[a],b:"c".py'),
}


def store(project, name, report):
    session = project.session(name, cwd=".")
    record = Record(report, RunMetadata(), Conditions.of(session.settings, session.cwd), time.time())
    project.cache.store(session.target, (), record)


def saved(project, saving, names=("conv", "head")):
    path = project.root / saving.name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saving.data(SCRIPT))
    # As Python reads it.
    text = saving.text(SCRIPT).replace("\r\n", "\n").replace("\r", "\n")
    store(project, saving.name, report_for(CONFIGS["x86"], text, names, str(path.resolve())))
    return path


def saved_apart(project):
    """With the layers' definitions in `model.py`, and the config in `quantize.py`."""
    script, model = (str(project.write(name, SCRIPT).resolve()) for name in ("quantize.py", "model.py"))
    report = report_for(CONFIGS["x86"], SCRIPT, path=script)
    layers = report_for(CONFIGS["x86"], SCRIPT, path=model).conversions[0].layers
    runs = (dataclasses.replace(report.conversions[0], layers=layers),)
    store(
        project,
        "quantize.py",
        dataclasses.replace(report, runs=runs, sources={script: SCRIPT, model: SCRIPT}),
    )
