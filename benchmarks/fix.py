"""`qdqlint fix` against reverting the layers of lowest SQNR, on a pretrained model that int8 breaks.

Each edited script is judged in plain torch, by top-1 agreement with the float model on reviews that the
search has not seen. Run from the repository's root: `python -m benchmarks.fix`.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder
from qdqlint.report.layer import FLOAT
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.cache import Cache
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.fixer import Fixer, goal_of
from qdqlint.session.session import Session
from qdqlint.session.target import Target
from qdqlint.session.workers import RunCallbacks, Workers
from qdqlint.settings import Settings

SCRIPT = Path(__file__).resolve().parent.parent / "examples" / "sentiment" / "quantize.py"
TARGET_DB = 17
AGREEMENT = 0.95
UNSEEN_SEEDS = range(100, 140)


class Judge:
    def __init__(self) -> None:
        sys.path.insert(0, str(SCRIPT.parent))
        script = self._run(SCRIPT.read_text())
        self._batches = [script["encode"](script["reviews"](8, seed)) for seed in UNSEEN_SEEDS]
        self._float_classes = self._classes(script["model"])
        self._configs = _configs(script["quantized"])
        self._show("as it is", script["quantized"])

    def agreement(self, name: str, text: str) -> float:
        return self._show(name, self._run(text)["quantized"])

    def _run(self, text: str) -> dict[str, Any]:
        names: dict[str, Any] = {"__name__": "__main__"}
        exec(text, names)
        return names

    @torch.no_grad()
    def _classes(self, model: Any) -> torch.Tensor:
        return torch.cat([model(**batch).logits.argmax(1) for batch in self._batches])

    def _show(self, name: str, quantized: Any) -> float:
        agreement = (self._classes(quantized) == self._float_classes).double().mean().item()
        changed = sum(config != self._configs[node] for node, config in _configs(quantized).items())
        print(f"{name}: {changed} layers changed, agreement {agreement:.1%}", flush=True)
        return agreement


def _configs(quantized: Any) -> dict[str, tuple[Any, ...]]:
    """How each linear layer stores its weight."""
    linears = {name: module for name, module in quantized.named_modules() if hasattr(module, "in_features")}
    weights = {
        name: each.weight() if callable(each.weight) else each.weight for name, each in linears.items()
    }
    return {name: (each.dtype, each.is_quantized and each.qscheme()) for name, each in weights.items()}


def main() -> None:
    workers = Workers()
    with tempfile.TemporaryDirectory() as cache:
        session = Session(Target(str(SCRIPT)), Settings(), workers, Cache(Path(cache)))
        session.analyze(RunCallbacks())
        assert session.record
        report = session.record.report
        outcome = Fixer(session, goal_of(session.settings, TARGET_DB, None), RunCallbacks()).search()
    workers.close()
    print(*outcome.summary, sep="\n", flush=True)

    judge = Judge()
    judge.agreement("fix", outcome.edits[0].after)
    layers = [layer for layer in report.conversions[0].layers if layer.quantized and layer.local]
    layers.sort(key=lambda layer: layer.local_sqnr_db or 0.0)
    for count in range(1, len(layers) + 1):
        fix = SetConfig(0, {layer.fqn: (FLOAT,) for layer in layers[:count]})
        (edit,) = writing.edits_for(fix, report, EditBuilder(on_disk, lambda location: location), None)
        if judge.agreement(f"the {count} of lowest local SQNR in float", edit.after) >= AGREEMENT:
            break


if __name__ == "__main__":
    main()
