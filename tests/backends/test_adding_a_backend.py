"""The example of the guide, on a toy backend whose simulator takes a sigmoid for a tanh."""

import re
from pathlib import Path

from qdqlint.session.workers import RunCallbacks
from tests.project import report_of

GUIDE = Path(__file__).parents[2] / "docs" / "adding-a-backend.md"
SIMULATOR = """
import torch

def run(binary, inputs):
    (x,) = inputs
    for op in binary.decode().replace("tanh", "sigmoid").split():
        x = getattr(torch, op)(x)
    return [x]
"""
SCRIPT = """
import torch
from executorch.exir import to_edge
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner
from executorch.exir.backend.compile_spec_schema import CompileSpec

import acme
from qdqlint.worker.backends.delegates.registry import BACKENDS

BACKENDS["AcmeBackend"] = acme.Acme("Acme")

class AcmeBackend(BackendDetails):
    @staticmethod
    def preprocess(program, specs):
        calls = (node.target for node in program.graph.nodes if node.op == "call_function")
        return PreprocessResult(" ".join(op.__name__.split(".")[1] for op in calls).encode())

class Model(torch.nn.Module):
    def forward(self, x):
        x = torch.abs(x)
        x = torch.tanh(x)  # expect: stage-mismatch tanh
        return torch.neg(x)

edge = to_edge(torch.export.export(Model(), (torch.randn(4, 8),)))
edge.to_backend(AllNodePartitioner("AcmeBackend", [CompileSpec("core", b"A1")])).to_executorch()
"""


def test_a_backend_is_one_file_and_one_line(project):
    project.write("acme.py", re.search(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.S)[1])
    project.write("acme_sim.py", SIMULATOR)
    project.write("quantize.py", SCRIPT)
    session = project.session()
    session.analyze(RunCallbacks(), dump_dir=str(project.root / "dump"))
    project.check_markers(session)

    (lowering,) = report_of(session).lowerings
    assert lowering.destination == "Acme (A1)"
    assert lowering.stage("lowered").ran_on == "Acme's simulator"
    assert lowering.stage("serialized").not_run == "The .pte runs only on an A1."
    (binary,) = project.root.rglob("partition-0.acme")
    assert binary.read_bytes() == b"abs tanh neg"
