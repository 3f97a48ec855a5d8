"""Projects whose results have thousands of layers, without the hours that measuring them would take.

A real run of `tests/cases/weight_range` gives the layers, with their evidence and candidates. They are copied
under new names onto the lines of a generated `model.py`, and stored through the real cache. Every tenth copy
is of the layer that has a finding.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from qdqlint.report import Conversion, Layer, Location, Module
from qdqlint.session.cache import Cache
from qdqlint.session.record import Record
from qdqlint.session.session import Session
from qdqlint.session.target import Target
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings

_CASE = Path(__file__).parents[2] / "tests" / "cases" / "weight_range"
_HURT, _HEALTHY = "blocks.1.expand", "blocks.1.project"
_HURT_EVERY = 10


@dataclass(frozen=True)
class LargeProject:
    script: Path
    model: Path
    record: Record
    definitions: list[int]
    """The lines of `model` that define layers."""


def measure_small_model(folder: Path, cache: Cache) -> Record:
    shutil.copytree(_CASE, folder, ignore=shutil.ignore_patterns("__pycache__"))
    workers = Workers(warm=False)
    try:
        session = Session(Target.of_script(str(folder / "quantize.py")), Settings(), workers, cache)
        session.analyze(RunCallbacks())
    finally:
        workers.close()
    if not session.record:
        raise RuntimeError(f"{_CASE} gave no results: {session.failed and session.failed.failure}")
    return session.record


def enlarge(small: Record, cache: Cache, layers: int, lines: int) -> LargeProject:
    """Rewrites the small model's project, so that `lines` lines define `layers` layers between them."""
    script = Path(small.report.script)
    model = script.with_name("model.py")
    head = ["from torch import nn", "", "", "class Block(nn.Module):", "    def __init__(self):"]
    head.append("        super().__init__()")
    definitions = [f"        self.conv{n} = nn.Conv2d(16, 16, 1)" for n in range(lines)]
    calls = [f"        x = self.conv{n}(x)" for n in range(lines)]
    text = [*head, *definitions, "", "    def forward(self, x):", *calls, "        return x", ""]
    first_definition, first_call = len(head) + 1, len(head) + lines + 3

    def at(line: int) -> Location:
        return Location(str(model), line, (line, len(text[line - 1])))

    (run,) = small.report.conversions
    originals = run.layers_by_name()
    copies, tree = [], [Module("", "Net()"), Module("blocks", "ModuleList()")]
    for index in range(layers):
        block, n = divmod(index, lines)
        name = f"blocks.{block}.conv{n}"
        if n == 0:
            tree.append(Module(f"blocks.{block}", "Block()", class_body=Location(str(model), len(head))))
        tree.append(Module(name, "Conv2d(16, 16, kernel_size=(1, 1))", at(first_definition + n)))
        original = originals[_HEALTHY if (block + n) % _HURT_EVERY else _HURT]
        copy = _renamed(original, name, copies[-1].fqn if copies else None)
        copies.append(replace(copy, definition=at(first_definition + n), calls=(at(first_call + n),)))

    model.write_text("\n".join(text), encoding="utf-8")
    sources = small.report.sources | {str(model): "\n".join(text)}
    record = replace(small, report=replace(small.report, runs=(_with(run, copies, tree),), sources=sources))
    cache.store(Target.of_script(str(script)), (), record)
    return LargeProject(script, model, record, list(range(first_definition, first_definition + lines)))


def _renamed(layer: Layer, name: str, before: str | None) -> Layer:
    evidence = (replace(each, producer=each.producer and before, shared_with=()) for each in layer.evidence)
    return replace(layer, fqn=name, module=name, readers=(), evidence=tuple(evidence))


def _with(run: Conversion, layers: list[Layer], tree: list[Module]) -> Conversion:
    names = tuple(layer.fqn for layer in layers)
    return replace(
        run,
        layers=tuple(layers),
        tree=tuple(tree),
        modules=tuple(module.name for module in tree[1:]),
        overrides=tuple(replace(rule, covered=names, taken=names) for rule in run.overrides),
    )
