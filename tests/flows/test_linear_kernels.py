"""The kernels that a large model's passes get on some CPUs, against torch's own."""

import pytest

from tests.flows.test_torchao import analyze
from tests.flows.test_torchao_memory import HELPERS, figures
from tests.project import report_of

ON_ANY_CPU = """
from qdqlint.worker.flows.in_place import linear_kernels
linear_kernels._is_mkl_slow, linear_kernels._LARGE_WEIGHTS = (lambda: True), LARGE
used, real = [], linear_kernels._product_in
linear_kernels._product_in = lambda *args: used.append(1) or real(*args)
"""
MODEL = """
layers = nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Linear(256, 256, bias=False), nn.Linear(256, 3)
reference, x = nn.Sequential(*layers), torch.randn(2, 5, 256)
model = copy.deepcopy(reference)
quantize_(model, CONFIG())
with torch.no_grad():
    print("output", decibels(reference(x), model(x)))
print("used", len(used))
"""


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_onednn_gives_the_figures_of_torchs_own_kernels(project, config):
    def run(large):
        script = ON_ANY_CPU.replace("), LARGE", f"), {large}"), MODEL.replace("CONFIG", config)
        (conversion,) = report_of(analyze(project, HELPERS, *script, batches=1)).conversions
        return conversion, figures(project, "used")[-1]

    (plain, unused), (quick, used) = run(10**9), run(1)
    assert used > unused == 0
    assert quick.output.sqnr_db == pytest.approx(figures(project, "output")[-1], abs=0.001)
    for ours, torchs in zip(quick.layers, plain.layers, strict=True):
        assert ours.local_sqnr_db == pytest.approx(torchs.local_sqnr_db, abs=0.001)
        assert ours.evidence[0].impact_share == pytest.approx(torchs.evidence[0].impact_share, abs=2e-3)
        assert ours.impact == pytest.approx(torchs.impact, rel=0.01)


def test_onednn_gives_torchs_gradients(project):
    analyze(
        project,
        HELPERS,
        """
        from qdqlint.worker.flows.in_place.linear_kernels import QuickLinears
        quantize_(reference, Int8WeightOnlyConfig())
        model = nn.Sequential(nn.Linear(60, 50), nn.ReLU(inplace=True), nn.Linear(50, 7, bias=False))
        for x in torch.randn(2, 3, 60), torch.randn(60, 4).T, torch.randn(60):
            want = model(x.requires_grad_())
            with QuickLinears(bfloat16_backward=True, onednn_forward=True):
                got = model(x)
            assert (got.grad_fn.name() != want.grad_fn.name()) == (x.dim() > 1)
            ours, torchs = (torch.autograd.grad(y, x, want)[0] for y in (got, want))
            is_close = (ours - torchs).norm() < 0.01 * torchs.norm()  # bfloat16 has eight bits.
            print("close", int(got.allclose(want, atol=1e-6) and is_close))
        """,
    )
    assert figures(project, "close") == [1, 1, 1]


def test_a_weight_with_gaps_gets_torchs_kernel(project):
    analyze(
        project,
        HELPERS,
        """
        from qdqlint.worker.flows.in_place.linear_kernels import QuickLinears
        quantize_(reference, Int8WeightOnlyConfig())
        x, padded = torch.randn(3, 60), torch.randn(50, 64)
        for weight in padded[:, :60].contiguous(), padded[:, :60], padded[:, :60].T.contiguous().T:
            with torch.no_grad(), torch.profiler.profile() as profile, QuickLinears(onednn_forward=True):
                nn.functional.linear(x, weight), torch.mm(x, weight.T)
            print("onednn", sum(each.name == "mkldnn::_linear_pointwise" for each in profile.events()))
        """,
    )
    assert figures(project, "onednn") == [2, 0, 0]
