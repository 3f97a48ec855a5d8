"""python -m benchmarks.libraries [LIBRARY...]: each flow's figures, memory and `fix` on SmolLM2."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from benchmarks.fixing.processes import ROOT, run
from benchmarks.fixing.script import MAIN, Script
from benchmarks.fixing.stored import path_for, store
from benchmarks.fixing.table import heading, row, verdict
from benchmarks.performance.language_model import checked_usage, plain_usage

_CASES = Path(__file__).with_name("cases")
_PYTHON = ROOT / ".tools" / "llm" / "bin" / "python"
_REQUIREMENTS = ROOT / "requirements-llm.txt"
_GROWTH = "+5%"


def _printed_kl(stdout: str) -> float:
    return float(re.findall(r"output SQNR \S+ dB, KL (\S+)", stdout)[-1])


def _fresh_kl(path: Path) -> float:
    return _printed_kl(run(_PYTHON, path, "--fresh", cwd=path.parent)[0])


def _brute_force(script: Script, path: Path) -> dict[str, float]:
    job = Path(__file__).with_name("brute_force.py")
    stored = path_for(".json", asdict(script), job.read_text(), _REQUIREMENTS.read_text())
    if not stored.exists():
        stdout, _ = run(_PYTHON, job, stdin=json.dumps(str(path)), cwd=path.parent)
        store(stored, json.loads(stdout.splitlines()[-1]))
    return json.loads(stored.read_text())


def _fix(path: Path, cache: Path) -> dict[str, Any]:
    command = sys.executable, "-m", "qdqlint", "fix", MAIN, "--max-size", _GROWTH, "--format", "json"
    result = json.loads(run(*command, cwd=path.parent, statuses=(0, 1), QDQLINT_CACHE_DIR=str(cache))[0])
    print(*result["summary"], path.read_text(), sep="\n", file=sys.stderr)
    return result


def _measure(library: str, folder: Path) -> None:
    script, project = Script({MAIN: (_CASES / f"{library}.py").read_text()}), folder / "project"
    project.mkdir()
    (project / "pyproject.toml").write_text(f"[tool.qdqlint]\npython = {json.dumps(str(_PYTHON))}\n")
    path = script.write(project)

    plain, checked = plain_usage(path, _PYTHON), checked_usage(path, folder / "cache")
    (conversion,) = json.loads(checked.stdout)["runs"]
    kl, true_kl = conversion["output"]["kl_divergence"], _printed_kl(plain.stdout)
    memory = (checked.largest_mb + checked.own_mb) / plain.largest_mb
    print(f"KL {kl:.4f} against {true_kl:.4f}, and {memory:.2f}× the memory", file=sys.stderr)
    before, result = _fresh_kl(path), _fix(path, folder / "cache")
    after = _fresh_kl(path) if result["written"] else before
    print(f"KL on other text: {before:.4f} to {after:.4f}", file=sys.stderr)
    truth = _brute_force(script, script.write(project))
    impact = {each["fqn"]: each["impact"] for each in conversion["layers"]}
    agreement = spearmanr(list(truth.values()), [impact[name] for name in truth]).statistic
    row(
        library,
        verdict(f"{kl:.4f}; {true_kl:.4f}", abs(kl / true_kl - 1) <= 0.03),
        verdict(f"{agreement:.3f}", agreement >= 0.9),
        verdict(f"{memory:.2f}× of {plain.largest_mb:,.0f} MB", memory <= 1.5),
        verdict(f"{before:.3f} to {after:.3f}", after < before),
    )


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), sorted(x.stem for x in _CASES.glob("*.py"))
    parser.add_argument("libraries", nargs="*", help=f"any of {', '.join(known)}; all by default")
    libraries = parser.parse_args().libraries or known
    if unknown := [name for name in libraries if name not in known]:
        parser.error(f"unknown library {unknown[0]}")
    subprocess.run(ROOT / "scripts" / "setup-llm", check=True)
    heading("library", "KL: qdqlint; plain torch", "Spearman", "peak memory", "KL on other text, by `fix`")
    for library in libraries:
        with tempfile.TemporaryDirectory() as folder:
            _measure(library, Path(folder))


if __name__ == "__main__":
    main()
