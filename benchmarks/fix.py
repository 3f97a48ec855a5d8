"""`qdqlint fix` against reverting the layers of lowest SQNR, on a pretrained model that int8 breaks.

Both are judged by top-1 agreement with the float model on reviews that neither has seen.
Run from the repository's root: `python -m benchmarks.fix`.
"""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

from qdqlint.fixes import spelling
from qdqlint.fixes.plan import Plan
from qdqlint.fixes.workspace import Workspace
from qdqlint.report import Run
from qdqlint.report.layer import FLOAT
from qdqlint.rules.summary import precision
from qdqlint.session.cache import Cache
from qdqlint.session.fixing import Fixer, goal_of
from qdqlint.session.session import Session, on_disk
from qdqlint.session.target import Target
from qdqlint.session.workers import Observer, Workers
from qdqlint.settings import Settings

EXAMPLE = Path(__file__).parent.parent / "examples" / "sentiment"
TARGET_DB = 14
AGREEMENT = 0.95
UNSEEN = """
with torch.no_grad():
    unseen = [encode(reviews(8, seed)) for seed in range(100, 140)]
    same = [model(**batch).logits.argmax(1) == quantized(**batch).logits.argmax(1) for batch in unseen]
print("agreement", torch.cat(same).float().mean().item())
"""


def judge(text: str, before: Run, folder: Path, workers: Workers) -> tuple[int, float]:
    """The layers whose precision really changed, and the agreement as the script counts it in plain torch."""
    script, printed = folder / "judged.py", []
    script.write_text(text + UNSEEN)
    session = Session(Target.of_script(str(script)), Settings(batches=1), workers, Cache(folder / "cache"))
    session.analyze(Observer(output=printed.append))
    assert session.record
    after = {layer.fqn: precision(layer) for layer in session.record.report.runs[0].layers}
    changed = sum(after.get(layer.fqn, "float") != precision(layer) for layer in before.layers)
    return changed, float(re.findall(r"agreement ([\d.]+)", "".join(printed))[-1])


def main() -> None:
    workers = Workers()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(EXAMPLE, Path(temporary, "example"))).resolve()
        script = folder / "quantize.py"
        session = Session(Target.of_script(str(script)), Settings(), workers, Cache(Path(temporary, "cache")))
        session.analyze(Observer())
        assert session.record
        report = session.record.report
        (run,) = report.runs

        def show(name: str, text: str) -> tuple[int, float]:
            changed, agreement = judge(text, run, folder, workers)
            print(f"{name}: {changed} layers changed, agreement {agreement:.1%}", flush=True)
            return changed, agreement

        show("as it is", script.read_text())
        observer = Observer(lambda message, _: print(message, flush=True))
        outcome = Fixer(session, goal_of(session.settings, TARGET_DB, None), observer).search()
        print(*outcome.summary, sep="\n")
        count, _ = show("fix", outcome.edits[0].after)

        quantized = [layer for layer in run.layers if layer.quantized and layer.local]
        quantized.sort(key=lambda layer: layer.local_sqnr_db or 0.0)
        for size in range(count, len(quantized) + count, count):
            plan = Plan(0, {layer.fqn: (FLOAT,) for layer in quantized[:size]})
            (edit,) = spelling.spell(plan, report, Workspace(on_disk, lambda location: location), None)
            if show("lowest local SQNR", edit.after)[1] >= AGREEMENT:
                break
    workers.close()


if __name__ == "__main__":
    main()
