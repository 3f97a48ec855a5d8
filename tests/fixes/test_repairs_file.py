"""`qdq_repairs.py`: it stands alone, has only what is used, and keeps the user's changes."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import qdqlint
from qdqlint.fixes.builder import NotEditableError
from qdqlint.fixes.repairing import bundle as bundling
from qdqlint.fixes.repairing.bundle import bundle
from qdqlint.fixes.repairing.definitions import top_levels
from qdqlint.source.text import Source

FILES = list((Path(qdqlint.__file__).parent / "repairs").glob("*.py"))
DEFINED = Counter(
    name
    for path in FILES
    for each in top_levels(Source(path.read_text(encoding="utf-8")))
    if not each.imports and path.stem != "__init__"
    for name in each.names
)
ROUND, BOTH = frozenset(["round_weights"]), frozenset(["round_weights", "record_inputs"])
SCRIPT = """
import copy, sys
sys.modules["qdqlint"] = None
import torch
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from qdq_repairs import record_inputs, repair_prepared, round_weights

torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(16, 8)).eval(), torch.randn(64, 2) @ torch.randn(2, 16)
prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), (x,))
inputs = record_inputs(prepared)
prepared(x)
plain = copy.deepcopy(prepared)
repair_prepared(prepared, inputs, each_layer=[round_weights])
for each in (plain, prepared):
    weight = quantize_fx.convert_fx(each).get_submodule("0").weight().dequantize()
    print(float((x @ (weight - model[0].weight.detach()).T).square().mean()))
"""


def ruff(folder, *arguments):
    subprocess.run([sys.executable, "-m", "ruff", *arguments, "--isolated", "-qn"], cwd=folder, check=True)


def test_no_two_modules_define_the_same_name():
    assert [name for name, count in DEFINED.items() if count > 1] == []


@pytest.mark.parametrize("wanted", [ROUND, frozenset(DEFINED)])
def test_it_is_clean_and_has_only_what_is_used(tmp_path, wanted):
    (tmp_path / "qdq_repairs.py").write_text(text := bundle(wanted), encoding="utf-8")
    ruff(tmp_path, "check", "--select", "B,E4,E7,E9,F,I,UP,W", "--target-version", "py310")
    nodes = list(ast.walk(ast.parse(text)))
    modules = [x.module for x in nodes if isinstance(x, ast.ImportFrom)]
    modules += [alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names]
    assert {each.partition(".")[0] for each in modules} - sys.stdlib_module_names == {"torch"}
    assert ("def record_inputs(" in text) == ("record_inputs" in wanted)


@pytest.mark.system
def test_it_repairs_a_model_without_qdqlint(tmp_path):
    (tmp_path / "qdq_repairs.py").write_text(bundle(BOTH | {"repair_prepared"}), encoding="utf-8")
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, text=True)
    plain, repaired = map(float, printed.split())
    assert repaired < plain / 2


def test_formatting_is_no_change(tmp_path):
    (path := tmp_path / "qdq_repairs.py").write_text(bundle(BOTH), encoding="utf-8")
    style = "format = {quote-style = 'single', indent-style = 'tab', line-ending = 'cr-lf'}"
    ruff(tmp_path, "format", "--line-length", "60", "--config", style)
    formatted = path.read_bytes().decode()
    assert bundle(BOTH, formatted) == formatted != bundle(BOTH)
    smaller = bundle(ROUND, formatted)
    assert "record_inputs" not in smaller
    assert smaller.count("\n") == smaller.count("\r\n")


def test_an_update_keeps_what_the_user_changed_or_added(monkeypatch):
    def library(text):
        monkeypatch.setattr(bundling, "_library", top_levels(Source(text)).copy)
        bundle.cache_clear()

    def values(text):
        exec(text, scope := {})
        return {name: scope[name]() for name in ("a", "b", "c", "mine") if name in scope}

    text = "import math\nN = 1\ndef a():\n    return N\ndef b():\n    return math.ceil(N)\n"
    library(f"{text}def c():\n    return 1\n")
    first = bundle(frozenset("abc")).replace("return N", "return N + 10  # tuned")
    first = first.replace("import math", "import math\nimport os") + "def mine():\n    return os.sep\n"
    library(text.replace("N = 1", "N = 2"))
    second = bundle(frozenset("bc"), first)
    assert values(second) == {"a": 12, "b": 2, "c": 1, "mine": values(first)["mine"]}
    assert "# tuned" in second
    assert bundle(frozenset("bc"), second) == second
    assert values(bundle(frozenset(), second)).keys() == {"a", "mine"}
    with pytest.raises(NotEditableError, match="cannot be read as Python"):
        bundle(frozenset("b"), f"{second}def (")
    bundle.cache_clear()
