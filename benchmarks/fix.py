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
from qdqlint.report.layer import FLOAT
from qdqlint.session.cache import Cache
from qdqlint.session.fixing import Fixer, goal_of
from qdqlint.session.session import Session, on_disk
from qdqlint.session.target import Target
from qdqlint.session.workers import Observer, Workers
from qdqlint.settings import Settings

EXAMPLE = Path(__file__).parent.parent / "examples" / "sentiment"
TARGET_DB = 15
AGREEMENT = 0.95
UNSEEN = """
with torch.no_grad():
    unseen = [encode(reviews(8, seed)) for seed in range(100, 150)]
    same = [model(**batch).logits.argmax(1) == quantized(**batch).logits.argmax(1) for batch in unseen]
print("agreement", torch.cat(same).float().mean().item())
"""


def agreement(text: str, folder: Path, workers: Workers) -> float:
    """As the edited script itself counts it, in plain torch."""
    script, printed = folder / "judged.py", []
    script.write_text(text + UNSEEN)
    session = Session(Target.of_script(str(script)), Settings(batches=1), workers, Cache(folder / "cache"))
    session.analyze(Observer(output=printed.append))
    return float(re.findall(r"agreement ([\d.]+)", "".join(printed))[-1])


def main() -> None:
    workers = Workers()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(EXAMPLE, Path(temporary, "example"))).resolve()
        script = folder / "quantize.py"
        session = Session(Target.of_script(str(script)), Settings(), workers, Cache(Path(temporary, "cache")))
        session.analyze(Observer())
        assert session.record
        report = session.record.report
        print(f"unchanged: agreement {agreement(script.read_text(), folder, workers):.1%}", flush=True)

        outcome = Fixer(session, goal_of(session.settings, TARGET_DB, None), Observer()).search()
        print(*outcome.summary, sep="\n")
        changed = sum(len(plan.layers) for plan in outcome.plans)
        fixed = agreement(outcome.edits[0].after, folder, workers)
        print(f"fix: {changed} layers, agreement {fixed:.1%}", flush=True)

        quantized = [layer for layer in report.runs[0].layers if layer.quantized and layer.local]
        quantized.sort(key=lambda layer: layer.local_sqnr_db or 0.0)
        count, reached = changed, 0.0
        while reached < AGREEMENT and count < 2 * len(quantized):
            plan = Plan(0, {layer.fqn: (FLOAT,) for layer in quantized[:count]})
            (edit,) = spelling.spell(plan, report, Workspace(on_disk, lambda location: location), None)
            reached = agreement(edit.after, folder, workers)
            print(f"lowest local SQNR: {len(plan.layers)} layers, agreement {reached:.1%}", flush=True)
            count *= 2
    workers.close()


if __name__ == "__main__":
    main()
