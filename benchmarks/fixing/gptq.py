"""`repair_quantized` against llm-compressor's GPTQ, on SmolLM2 with the same 4-bit groups and data."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.fixing.processes import ROOT, Times, run
from benchmarks.fixing.script import Script
from benchmarks.fixing.stored import path_for, store
from benchmarks.fixing.table import heading, row, verdict

_TARGET_KL = 0.16
_SETUP = ROOT / "scripts" / "setup-llm"
_QUANTIZE = (
    'quantize_(model, config, lambda module, name: isinstance(module, torch.nn.Linear) and name != "lm_head")'
)
_OUR_IMPORTS = "from qdqlint.repairs import float_weights, repair_quantized, round_weights, tune_weight_range"
_OURS = f"""floats = float_weights(model)
{_QUANTIZE}
repair_quantized(model, floats, batches[:6], each_layer=[tune_weight_range, round_weights])"""
_THEIR_IMPORTS = """from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier"""
_THEIRS = """weights = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": 32}
recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
data = torch.utils.data.DataLoader([{"input_ids": ids} for ids in batches[:6]], batch_size=None)
oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe)"""


def _script_with(imports: str, step: str) -> Script:
    """The step alone is timed, without imports, loading and evaluation."""
    timed = f"""start = time.perf_counter(), time.process_time()
{step}
print(f"took {{time.perf_counter() - start[0]}} s, CPU {{time.process_time() - start[1]}} s")"""
    return Script.of_case("smollm2_int4").edited(_QUANTIZE, timed, f"import time\n{imports}\n")


def _printed(script: Script, python: str | Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return run(python, script.write(Path(folder)), "--fresh", cwd=Path(folder))[0]


def _figures(printed: str) -> tuple[float, Times]:
    ((wall_s, cpu_s),) = re.findall(r"^took (\S+) s, CPU (\S+) s$", printed, re.MULTILINE)
    (kl,) = re.findall(r"dB, KL (\S+)", printed)
    return float(kl), Times(float(wall_s), float(cpu_s))


def _llm_compressor() -> tuple[float, Times]:
    script = _script_with(_THEIR_IMPORTS, _THEIRS)
    path = path_for(".json", script.files, (ROOT / "requirements-llm.txt").read_text())
    if not path.exists():
        subprocess.run(_SETUP, check=True)
        store(path, _printed(script, ROOT / ".tools" / "llm" / "bin" / "python"))
    return _figures(json.loads(path.read_text()))


def compare() -> None:
    heading("tool", "KL", "time", "target")
    their_kl, their_times = _llm_compressor()
    row("llm-compressor's GPTQ", f"{their_kl:.4f}", their_times, "")
    kl, times = _figures(_printed(_script_with(_OUR_IMPORTS, _OURS), sys.executable))
    row(
        "`repair_quantized`",
        verdict(f"{kl:.4f}", kl <= min(their_kl, _TARGET_KL)),
        verdict(str(times), times.wall_s <= their_times.wall_s),
        f"KL at most {_TARGET_KL}, and no more KL or time than llm-compressor",
    )
