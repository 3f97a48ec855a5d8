import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchao.quantization.pt2e import HistogramObserver

from benchmarks.brute_force import output_errors
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.probes import Probes
from qdqlint.worker.compare.resumable_pass import ResumablePass
from qdqlint.worker.compare.tensors import Batch
from tests.compare.flow import int8, measure


class Chain(nn.Module):
    def __init__(self, between=torch.tanh, after=None):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(16, 16) for _ in range(3))
        self.between, self.after = between, after or (lambda x: x)

    def forward(self, x):
        return self.after(self.last(torch.tanh(self.second(self.between(self.first(x))))))


BETWEEN = {
    "smooth": torch.tanh,
    "round": torch.round,
    "detach": torch.detach,
    "argmax": lambda x: torch.eye(16)[x.argmax(1)],
    "no derivative": lambda x: torch.special.zeta(x.sigmoid().exp().exp(), 1.0),
    "a weak gradient beside none": lambda x: torch.sub(x.round(), x / 100),
}


def shares_by_brute_force(measured, inputs):
    errors = output_errors(measured.converted, [(x,) for x in inputs])
    return {
        module: error / sum(errors.values()) for (module, op, _), error in errors.items() if op == "linear"
    }


@pytest.mark.parametrize("between", BETWEEN)
def test_impact_is_brute_forces_with_or_without_a_gradient(between):
    torch.manual_seed(0)
    inputs = [torch.randn(128, 16) for _ in range(2)]
    measured = measure(Chain(BETWEEN[between]), inputs)
    assert sum(layer.impact for layer in measured.run.layers) == pytest.approx(1)
    expected = shares_by_brute_force(measured, inputs)
    assert expected.keys() == {"first", "second", "last"}
    assert {name: measured.layers[name].impact for name in expected} == pytest.approx(expected, abs=0.03)
    assert any("backward pass failed" in note for note in measured.run.notes) == (between == "no derivative")


@pytest.mark.parametrize("mask", [-1e4, -torch.inf])
def test_masked_logits_change_nothing_for_the_others(mask):
    def measured(after):
        torch.manual_seed(0)
        return measure(Chain(after=after), [torch.randn(256, 16)]).run

    masked = measured(lambda x: x.masked_fill(torch.arange(16) >= 8, mask))
    cut = measured(lambda x: x[:, :8])
    assert masked.output.sqnr_db == pytest.approx(cut.output.sqnr_db, abs=0.01)
    impacts = [[layer.impact for layer in run.layers if layer.op == "linear"] for run in (masked, cut)]
    assert impacts[0] == pytest.approx(impacts[1], abs=0.03)


def test_an_infinite_mask_that_is_quantized_is_named():
    torch.manual_seed(0)
    mask = torch.full((16, 16), -torch.inf).triu(1)
    model = Chain(lambda x: torch.softmax(x + mask, -1))
    first, *_ = measure(model, [torch.randn(16, 16)], int8(observer=HistogramObserver)).warnings()
    assert (first.layer, first.cause.kind) == ("add", "mask-constant")


def test_a_resumed_run_is_brute_forces_for_every_layer():
    torch.manual_seed(0)
    x = torch.randn(32, 16)
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(16, 16), nn.SiLU(inplace=True))))
    measured = measure(model[:-1], [x])
    expected = output_errors(measured.converted, [(x,)])
    runs = ResumablePass(measured.models, Batch((x,)), seed=0)
    for index, layer in enumerate(measured.run.layers):
        with FlopCounterMode(display=False) as counter:
            error = (runs.with_only(index)["output"] - runs.reference["output"]).square().sum().item()
        assert error == pytest.approx(expected.pop((layer.module, layer.op, 0), 0), rel=1e-3), layer.fqn
    assert not expected
    assert 0 < counter.get_total_flops() <= 2 * 32 * 16 * 16, "the last run repeats earlier layers"


def test_a_preview_is_near_brute_force_and_changes_no_later_figure():
    torch.manual_seed(0)
    x = torch.randn(8, 64, 16)
    measured = measure(Chain(), [x])
    plain, previewed, previews = Measurement(measured.models, 1), Measurement(measured.models, 1), []
    plain.add(Batch((x,)))
    previewed.add(Batch((x,)), preview=lambda: previews.append(previewed.layers()))

    (rough,) = previews
    assert rough != previewed.layers() == plain.layers()
    expected = shares_by_brute_force(measured, [x])
    assert {each.fqn: each.impact for each in rough if each.fqn in expected} == pytest.approx(
        expected, abs=0.15
    )
    exact_db = [each.alone_sqnr_db for each in measured.run.layers]
    assert [each.alone_sqnr_db for each in rough] == pytest.approx(exact_db, abs=2)


class WritesInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        y = self.linear(x)
        y += x
        return y.relu_()


def test_a_preview_of_a_deep_model_describes_its_worst_layers_in_full():
    torch.manual_seed(0)
    x = torch.randn(8, 64, 16)
    models = measure(nn.Sequential(*(WritesInPlace() for _ in range(16))), [x]).models
    plain, previewed, previews = Measurement(models, 1), Measurement(models, 1), []
    plain.add(Batch((x,)))
    previewed.add(Batch((x,)), preview=lambda: previews.append(previewed.layers()))

    def figures(layer):
        return layer.local, layer.weight, [(x.role, x.low, x.high, x.local_share) for x in layer.evidence]

    pairs = sorted(zip(previews[0], plain.layers(), strict=True), key=lambda each: -each[0].impact)
    assert all(figures(rough) == figures(final) for rough, final in pairs[:10])
    assert not any(rough.local or rough.weight for rough, _ in pairs[10:])
    assert any(final.weight for _, final in pairs[10:])
    assert previewed.layers() == plain.layers()


def test_the_probes_of_a_large_output_are_even_and_independent_signs():
    output = torch.zeros(1, (1 << 20) + 3, requires_grad=True) + 1
    edge = torch.autograd.graph.get_gradient_edge(output)
    ((signs,),) = Probes({"output": output}, batches=1000, seed=0).gradients([edge])
    assert signs.abs().eq(1).all()
    assert abs(signs.mean()) < 0.005
    assert all(abs((signs * signs.roll(shift)).mean()) < 0.005 for shift in range(1, 9))
