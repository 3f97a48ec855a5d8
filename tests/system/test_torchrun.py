"""Two gloo ranks on loopback, under the real torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from qdqlint.session.workers import RunCallbacks
from tests.project import report_of
from tests.session.processes import SLEEPER, assert_all_end, cancel, interrupt
from tests.worker.scripts import text_at, told

pytestmark = pytest.mark.system

TWO = {"torchrun": ["--nproc-per-node=2"], "env": {"GLOO_SOCKET_IFNAME": "lo"}, "timeout-s": 120}
PRELUDE = """
import os, torch, torch.distributed as dist
from torch import nn

rank, size = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
if size > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
"""
SHARDED = """
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
calibration = [torch.randn(16, 8) for _ in range(2)]
evaluation = [torch.randn(16, 8) * (1 + index / 4) for index in range(5)]
quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
prepared = prepare_pt2e(torch.export.export(model, (calibration[0],)).module(), quantizer)
for batch in calibration:
    prepared(batch)
quantized = convert_pt2e(prepared)

sums = torch.zeros(2, dtype=torch.float64)
with torch.no_grad():
    for batch in (calibration + evaluation)[rank::size]:
        want, got = model(batch).double(), quantized(batch).double()
        sums += torch.stack([want.square().sum(), (want - got).square().sum()])
if size > 1:
    dist.all_reduce(sums)
    assert dist.get_pg_count() == 1
    dist.destroy_process_group()
os.write(1, f"oracle {10 * torch.log10(sums[0] / sums[1])}\\n".encode())
"""
WRAPPED = """
from torch.ao import quantization

body = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
model = nn.parallel.DistributedDataParallel(body).eval()
batch = torch.randn(16, 8)
dist.barrier()
if rank == 1:
    quantized = quantization.quantize_dynamic(model, {nn.Linear})
    with torch.no_grad():
        want, got = body(batch), quantized.module(batch)
    print("oracle", (20 * torch.log10(want.norm() / (want - got).norm())).item())
dist.barrier()
print("past the milestone")
dist.destroy_process_group()
"""


def test_two_ranks_give_the_figures_of_one_process(project):
    project.write("quantize.py", PRELUDE + SHARDED)
    alone = project.run(batches="all")
    together = project.run(batches="all", **TWO)

    assert together.inputs == alone.inputs
    assert together.inputs.batches == 7
    assert together.output.sqnr_db == pytest.approx(told(project.output)[0], abs=0.01)
    assert together.output.sqnr_db == pytest.approx(alone.output.sqnr_db, abs=0.01)
    assert len([layer for layer in alone.layers if layer.weight]) == 3
    for one, two in zip(alone.layers, together.layers, strict=True):
        for measure in ("local", "propagated", "weight"):
            want, got = getattr(one, measure), getattr(two, measure)
            assert (got and got.sqnr_db) == pytest.approx(want and want.sqnr_db, abs=0.01)
        assert two.impact == pytest.approx(one.impact, abs=0.02)
        assert [each.name for each in two.candidates] == [each.name for each in one.candidates]


def test_one_rank_converts_a_wrapped_model_and_our_own_run_ends_at_its_milestone(project):
    project.write("inputs.py", "import __main__\ndef batches():\n    return [__main__.batch]\n")
    project.write("quantize.py", PRELUDE + WRAPPED)
    session = project.analyze(inputs="inputs.py:batches", **TWO)
    report = report_of(session)
    assert report.failure is None, report.failure
    (run,) = report.conversions
    assert run.output.sqnr_db == pytest.approx(told(project.output)[0], abs=0.01)
    assert project.output.count("past the milestone") == 2

    printed = []
    session.refresh(RunCallbacks(output=printed.append))
    assert (session.failed, session.record.until) == (None, "milestone")
    assert session.record.report.conversions == report.conversions
    assert "past the milestone" not in "".join(printed)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise ValueError('no shard')", "Rank 1: ValueError: no shard"),
        ("os.kill(os.getpid(), 11)", "Rank 1: The script was killed by SIGSEGV."),
    ],
)
def test_a_failing_rank_is_named_while_the_other_waits_for_it(project, fault, message):
    no_core = "import resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    project.write("quantize.py", f"{PRELUDE}{no_core}if rank == 1:\n    {fault}\ndist.barrier()\n")
    failure = report_of(project.analyze(**TWO)).failure
    assert (failure.message, text_at(failure.location)) == (message, fault)


def test_cancelling_ends_every_rank_and_torchrun(project):
    torchrun = "int(open(f'/proc/{os.getppid()}/stat').read().rpartition(')')[2].split()[1])"
    project.write(
        "quantize.py", f"import os\nos.write(2, b'pids %d %d\\n' % (os.getppid(), {torchrun}))" + SLEEPER
    )
    assert_all_end(interrupt(project.session(**TWO), cancel, count=8))


def test_torchrun_may_start_qdqlint_itself(project):
    body = """
model = nn.Sequential(nn.Linear(8, 4))
quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
for batch in [torch.randn(16, 8) for _ in range(3)][rank::size]:
    quantized(batch)
"""
    script = project.write("quantize.py", PRELUDE + body)
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--nproc-per-node",
        "2",
        "--log-dir",
        project.root,
    ]
    done = subprocess.run(
        [*torchrun, "-m", "qdqlint", "check", script, "--format", "json"],
        env=os.environ | TWO["env"] | {"QDQLINT_CACHE_DIR": str(project.cache.folder)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    (run,) = json.loads(done.stdout)["runs"]
    assert run["inputs"]["held_out"] == 3
