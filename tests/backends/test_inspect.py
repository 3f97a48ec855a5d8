"""One run, shown by `inspect`, the JSON, the hover and the page, against what the script itself prints."""

import json
import os
import re
import subprocess
import sys

import pytest

from qdqlint.session.workers import RunCallbacks
from tests.editor import Editor

SCRIPT = """
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)
model = nn.Sequential()
model.add_module("[red]<b>", nn.Conv2d(3, 8, 3))
model.add_module("head", nn.Conv2d(8, 4, 1))
batch = torch.rand(1, 3, 8, 8)
spec = EthosUCompileSpec("ethos-u55-128")
quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
quantizer.set_module_name("head", None)
prepared = prepare_pt2e(torch.export.export(model.eval(), (batch,)).module(), quantizer)
prepared(batch)
program = torch.export.export(convert_pt2e(prepared), (batch,))
edge = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
info = get_delegation_info(edge.exported_program().graph_module)
print("delegation", info.num_delegated_nodes, info.num_non_delegated_nodes)
print("bytes", len(edge.to_executorch().buffer))
"""
LOWERING_LINE = 20
SETTINGS = """
[tool.qdqlint]
env = { PYTEST_CURRENT_TEST = "" }

[tool.qdqlint.expect]
transformed.annotations = [{ op = "conv2d", output = "int8 affine", count = 1 }]
edge.operators.convolution = 2
lowered.tosa-operators.CONV2D = 2
"""


def qdqlint(project, *arguments):
    env = {**os.environ, "QDQLINT_CACHE_DIR": str(project.cache.folder)}
    command = [sys.executable, "-m", "qdqlint", *arguments]
    return subprocess.run(command, cwd=project.root, env=env, capture_output=True, text=True)


async def test_every_view_of_a_lowering(project, tmp_path):
    project.write("pyproject.toml", SETTINGS)
    project.write("quantize.py", SCRIPT)
    printed = []
    project.session().analyze(RunCallbacks(output=printed.append), dump_dir=str(tmp_path / "dump"))
    counts = re.search(r"delegation (\d+) (\d+)\nbytes (\d+)", "".join(printed))
    delegated, on_cpu, size = map(int, counts.groups())
    (pte,) = (tmp_path / "dump").rglob("*.pte")
    assert pte.stat().st_size == size

    project.write("quantize.py", f"# Cached results follow their lines.{SCRIPT}")
    shown = qdqlint(project, "inspect", "quantize.py")
    assert shown.returncode == 0, shown.stderr
    assert re.search(rf"total +{delegated} +{on_cpu}\b", shown.stdout)
    assert re.search(r"CONV2D +1\b", shown.stdout)
    assert re.search(r"head +aten.convolution.default", shown.stdout)
    assert "[red]<b>" in shown.stdout
    assert "Vela's estimates by layer" in shown.stdout

    checked = json.loads(qdqlint(project, "check", "quantize.py", "--format", "json").stdout)
    (lowering,) = checked["lowerings"]
    assert checked["cached"]
    assert lowering["location"]["line"] == LOWERING_LINE + 1
    assert (lowering["delegation"]["delegated"], lowering["delegation"]["not_delegated"]) == (
        delegated,
        on_cpu,
    )
    (broken,) = (each for each in checked["diagnostics"] if each["code"] == "expectation-failed")
    assert broken["message"] == "lowered stage: expected 2 TOSA CONV2D, found 1"
    assert broken["line"] == LOWERING_LINE + 1

    qdqlint(project, "report", "quantize.py", "-o", str(tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert f'["total","{delegated}","{on_cpu}"]' in page
    assert "[red]<b>" not in page

    editor = await Editor(project.root).start(project.cache.folder)
    editor.open("quantize.py")
    hover = await editor.hover("quantize.py", LOWERING_LINE)
    await editor.stop()
    assert f"| total | {delegated} | {on_cpu} |" in " ".join(hover.split())
    assert r"\[red\]\<b\>" in hover


@pytest.mark.no_torch
def test_a_dump_that_cannot_be_written_is_refused_before_the_run(project):
    project.write("quantize.py", "raise SystemExit('ran')")
    refused = qdqlint(project, "inspect", "quantize.py", "--dump", "quantize.py")
    assert refused.returncode == 2
    assert refused.stderr == "qdqlint: cannot dump into quantize.py: it is not a folder\n"
