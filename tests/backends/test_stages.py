"""Models on their way through ExecuTorch, with planted faults. The scripts print ExecuTorch's own figures."""

import json
import re
import textwrap
from collections import Counter
from pathlib import Path

import pytest

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of

PRELUDE = """\
import copy, json, os, signal, torch
from torch import nn
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config as arm_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer, get_symmetric_quantization_config as xnnpack_config
)
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.devtools.backend_debug import get_delegation_info
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)
x = torch.randn(4, 8)

def quantized(model, quantizer=None, **options):
    quantizer = quantizer or XNNPACKQuantizer().set_global(xnnpack_config(**options))
    prepared = prepare_pt2e(torch.export.export(model.eval(), (x,)).module(check_guards=False), quantizer)
    with torch.no_grad():
        for batch in (x, x.flip(0), x.flip(1)):
            prepared(batch)
    return torch.export.export(convert_pt2e(prepared), (x,))

def on_xnnpack(program, **options):
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], **options)

def tell(edge):
    info = get_delegation_info(edge.exported_program().graph_module)
    rows = sorted([row.delegated, row.non_delegated] for row in info.delegation_by_operator.values())
    totals = [info.num_delegated_subgraphs, info.num_delegated_nodes, info.num_non_delegated_nodes]
    print("oracle", json.dumps([*totals, rows]))

def in_layer(node, name):
    return any(path == name for path, _ in node.meta.get("nn_module_stack", {}).values())

"""


def write(project, body):
    project.write("quantize.py", PRELUDE + textwrap.dedent(body))


def analyze(project, body, *ignored):
    """Random inputs and tiny layers would add findings that are not about the lowering."""
    write(project, body)
    session = project.analyze(ignore=["low-sqnr", "unshadowable-op", "missing-qconfig", *ignored])
    failure = report_of(session).failure
    assert not failure or failure.kind != "internal", failure.traceback
    project.check_markers(session)
    return session


def told(project):
    return [json.loads(line) for line in re.findall(r"^oracle (.*)", project.output, re.MULTILINE)]


def counts(lowering):
    table = lowering.delegation
    rows = sorted([row.delegated, row.not_delegated] for row in table.operators)
    return [len(table.partitions), table.delegated, table.not_delegated, rows]


def runners(lowering):
    return {stage.name: stage.ran_on for stage in lowering.stages}


def test_an_op_that_ethos_u55_cannot_run(project):
    write(
        project,
        """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(8, 16)
                self.last = nn.Linear(16, 4)

            def forward(self, x):
                x = self.first(x)
                x = torch.sort(x).values  # expect: not-delegated sort
                return self.last(x)

        spec = EthosUCompileSpec("ethos-u55-128")
        program = quantized(Model(), EthosUQuantizer(spec).set_global(arm_config()))
        edge = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
        tell(edge)
        print("pte", len(edge.to_executorch().buffer))
        """,
    )
    session, printed = project.session(ignore=["low-sqnr"]), []
    session.analyze(RunCallbacks(output=printed.append), dump_dir=str(project.root / "dump"))
    project.output = "".join(printed)
    project.check_markers(session)

    (lowering,) = report_of(session).lowerings
    assert (lowering.backend, lowering.target, lowering.run) == ("Ethos-U", "ethos-u55-128", 0)
    assert [counts(lowering)] == told(project)
    assert [partition.layers for partition in lowering.delegation.partitions] == [("first",), ("last",)]
    (sort,) = lowering.delegation.rejected
    assert (sort.op, sort.extra_partitions) == ("aten.sort.default", 1)
    assert sort.reason

    lowered = lowering.stage("lowered")
    assert (lowered.ran_on, lowered.tosa_operators["CONV2D"]) == ("the TOSA reference model", 2)
    assert lowered.comparison.deviation.is_tolerated
    assert "FVP_Corstone_SSE-300_Ethos-U55" in lowering.stage("serialized").not_run
    assert any("compared on the TOSA that it was compiled from" in note for note in lowering.notes)
    (linear,) = (each for each in lowering.stage("transformed").annotations if "linear" in each.op)
    assert (linear.count, linear.inputs[1]) == (2, "int8 per-channel symmetric")

    rows = [row for estimate in lowering.estimates for row in estimate.layers if row.macs]
    assert [(row.site.layer, row.macs) for row in rows] == [("first", 4 * 8 * 16), ("last", 4 * 16 * 4)]

    files = {Path(path).name: Path(path).read_bytes() for path in lowering.artifacts}
    assert f"pte {len(files['program.pte'])}" in project.output
    assert files["partition-1.command-stream.bin"].startswith(b"COP1")
    (block,) = json.loads(files["partition-0.tosa.json"])["regions"][0]["blocks"]
    assert "CONV2D" in [operator["op"] for operator in block["operators"]]
    assert b"USER_INPUT" in files["5-edge.txt"]


@pytest.mark.system
def test_passes_that_corrupt_one_layer(project):
    session = analyze(
        project,
        """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(8, 8)
                self.inside = nn.Linear(8, 8)  # expect: stage-mismatch inside
                self.last = nn.Linear(8, 8)

            def forward(self, x):
                x = self.inside(self.first(x))
                return self.last(torch.sigmoid(x))  # expect: stage-mismatch sigmoid

        class Swap(ExportPass):
            def call_operator(self, op, args, kwargs, meta):
                op = ops.edge.aten.tanh.default if op == ops.edge.aten.sigmoid.default else op
                return super().call_operator(op, args, kwargs, meta)

        program = quantized(Model())
        to_edge(program).transform([Swap()])

        def corrupting(program, specs, real=XnnpackBackend.preprocess):
            for node in program.graph.nodes:
                if node.target == ops.edge.aten.linear.default and in_layer(node, "inside"):
                    weight = node.args[1]
                    weight.update_arg(1, weight.args[1] * 2)
            return real(program, specs)

        XnnpackBackend.preprocess = corrupting
        on_xnnpack(program)
        """,
    )
    swapped, opaque = report_of(session).lowerings
    mismatches = [
        [stage.name for stage in lowering.stages if stage.comparison and stage.comparison.is_mismatch]
        for lowering in (swapped, opaque)
    ]
    assert mismatches == [["edge"], ["lowered"]]
    deviation = opaque.stage("lowered").comparison.divergence.deviation
    assert len(deviation.index) == 2
    assert deviation.error > 10 * deviation.step


def test_a_fault_that_hides_when_looked_at_is_bisected(project):
    """As a faulty fusion would, which does not happen once the layers are outputs."""
    analyze(
        project,
        """
        class Model(nn.Module):
            def forward(self, x):
                x = torch.sigmoid(x)
                x = torch.tanh(x)  # expect: stage-mismatch tanh
                return torch.abs(x)

        def corrupting(program, specs, real=XnnpackBackend.preprocess):
            is_fused = len(program.graph_signature.user_outputs) == 1
            for node in program.graph.nodes:
                if node.target == ops.edge.aten.tanh.default and is_fused:
                    node.target = ops.edge.aten.sigmoid.default
            return real(program, specs)

        XnnpackBackend.preprocess = corrupting
        on_xnnpack(torch.export.export(Model(), (x,)))
        """,
    )


def test_rounding_that_adds_up_is_only_a_hint(project):
    session = analyze(
        project,
        """
        class Model(nn.Module):
            def forward(self, x):
                return (torch.tanh(x) - torch.tanh(x.double()).float()) * 1e9

        on_xnnpack(torch.export.export(Model(), (x,)))
        """,
        "not-delegated",
    )
    comparison = report_of(session).lowerings[0].stage("lowered").comparison
    assert comparison.deviation.outside
    assert [each.severity for each in diagnostics_of(session)] == ["hint"]


@pytest.mark.system
def test_healthy_models_get_no_finding(project):
    session = analyze(
        project,
        """
        class Stateful(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(8, 8)
                self.register_buffer("total", torch.ones(4, 8))

            def forward(self, x):
                total = torch.maximum(self.total * 0.5, self.linear(x))
                self.total.copy_(total)
                return total

        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        programs = quantized(model), quantized(model, is_dynamic=True, is_per_channel=True)
        for program in (*programs, quantized(Stateful())):
            edge = on_xnnpack(program)
            tell(edge)
            edge.to_executorch()
        given = programs[0].graph.find_nodes(op="placeholder")
        print("dtypes", sorted(str(node.meta["val"].dtype).removeprefix("torch.") for node in given))
        """,
    )
    static, _, stateful = lowerings = report_of(session).lowerings
    assert [lowering.run for lowering in lowerings] == [0, 1, 2]
    assert list(map(counts, lowerings)) == told(project)
    in_pytorch = dict.fromkeys(("float", "transformed", "quantized", "exported", "edge"), "PyTorch")
    natively = dict.fromkeys(("lowered", "serialized"), "the ExecuTorch runtime")
    assert [runners(lowering) for lowering in lowerings] == [in_pytorch | natively] * 3
    assert static.stage("float").operators == {"aten.linear.default": 2, "aten.relu.default": 1}
    dtypes = Counter(static.stage("exported").placeholder_dtypes)
    assert f"dtypes {sorted(dtypes.elements())}" in project.output
    assert stateful.stage("serialized").comparison.deviation.is_tolerated
    assert "`total`" in stateful.notes[0]


def test_state_that_a_stage_loses(project):
    """Arm's quantizer rewrites `add_` as `add`, and the buffer never changes again."""
    session = analyze(
        project,
        """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("total", torch.zeros(4, 8))

            def forward(self, x):
                self.total.add_(x)  # expect: stage-mismatch add
                return self.total * x

        spec = EthosUCompileSpec("ethos-u55-128")
        to_edge(quantized(Model(), EthosUQuantizer(spec).set_global(arm_config())))
        """,
        "model-changed",
    )
    history = report_of(session).conversions[0].history
    assert (history.steps[history.change.step].call, history.change.reason) == ("prepare_pt2e", "state")


@pytest.mark.system
def test_the_float_program_lowered_by_mistake(project):
    session = analyze(
        project,
        """
        model = nn.Sequential(nn.Linear(8, 4))
        quantized(model)
        edge = to_edge(torch.export.export(model, (x,)))
        edge = edge.to_backend(XnnpackPartitioner())  # expect: stage-mismatch
        print("went on")
        """,
    )
    assert "float program" in diagnostics_of(session)[0].message

    (lowering,) = TrialRunner(session).execute({}, RunCallbacks()).lowerings
    assert lowering.delegation == report_of(session).lowerings[0].delegation
    assert set(runners(lowering).values()) == {None}

    printed = []
    session.analyze(RunCallbacks(output=printed.append), until="lowered")
    assert report_of(session).lowerings[0].delegation
    assert "went on" not in "".join(printed)


def test_failures_land_on_the_layer(project):
    """The script quantizes nothing, and the runtime's crash costs none of its results."""
    session = analyze(
        project,
        """
        class Model(nn.Module):
            def forward(self, x):
                x = torch.relu(x * x)
                x = torch.sigmoid(x)  # expect: stage-mismatch sigmoid
                return torch.tanh(x)  # expect: stage-mismatch tanh

        def has(program, op):
            return any(node.target == op for node in program.graph.nodes)

        from executorch.exir.lowered_backend_module import LoweredBackendModule

        def crashing(self, real=LoweredBackendModule.buffer, **options):
            if has(self.original_module, ops.edge.aten.sigmoid.default):
                os.kill(os.getpid(), signal.SIGSEGV)
            return real(self, **options)

        class Picky(XnnpackPartitioner):
            def partition(self, program):
                assert not has(program, ops.edge.aten.tanh.default), "no kernel"
                return super().partition(program)

        LoweredBackendModule.buffer = crashing
        edge = to_edge(torch.export.export(Model(), (x,)))
        edge.to_backend(XnnpackPartitioner())
        try:
            edge.to_backend(Picky())
        except AssertionError:
            pass
        """,
    )
    crashed, refused = (lowering.stage("lowered").failure for lowering in report_of(session).lowerings)
    assert (crashed.during, crashed.message) == ("running", "it crashed with SIGSEGV")
    assert (refused.during, refused.message) == ("lowering", "AssertionError: no kernel")


def test_a_float_model_on_tosa(project):
    session = analyze(
        project,
        """
        program = torch.export.export(nn.Sequential(nn.Linear(8, 4), nn.Tanh()), (x,))
        to_edge_transform_and_lower(program, partitioner=[TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))])
        """,
    )
    (lowering,) = session.record.report.lowerings
    assert (lowering.target, lowering.run) == ("TOSA-1.0+FP", None)
    assert lowering.stage("lowered").tosa_operators["TANH"] == 1
    assert lowering.stage("lowered").comparison.sqnr_db > 110


def test_a_missing_compiler_is_named(project):
    session = analyze(
        project,
        """
        from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner, model_converter

        model_converter.find_model_converter_binary = lambda: None
        edge = to_edge(torch.export.export(nn.Tanh(), (x,)))
        edge.to_backend(VgfPartitioner(VgfCompileSpec()))  # expect: stage-mismatch  # expect: script-error
        """,
    )
    assert "`model-converter`" in report_of(session).lowerings[0].stage("lowered").failure.message


@pytest.mark.system
def test_everything_else_works_without_executorch(project):
    project.write(
        "quantize.py",
        """
        import sys

        assert "executorch" not in sys.modules
        sys.modules["executorch"] = None  # Any import of it now fails, as if it were not installed.

        import torch
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        x = torch.randn(4, 8)
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
        prepared = prepare_pt2e(torch.export.export(torch.nn.Linear(8, 8), (x,)).module(), quantizer)
        prepared(x)
        convert_pt2e(prepared)
        """,
    )
    assert project.run().output.sqnr_db > 30
