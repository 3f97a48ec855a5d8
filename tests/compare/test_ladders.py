"""The formats that the planner chooses from, against the libraries' own rounding and brute force."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torchao import quantization

import qdqlint
from qdqlint.worker.compare.ladders import roundings
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.shadows import ShadowRun
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.in_place.candidates import build_shadows
from qdqlint.worker.flows.in_place.layers import pair_layers
from qdqlint.worker.flows.in_place.pair import ModuleTreePair
from qdqlint.worker.flows.torchao import tensors
from qdqlint.worker.flows.torchao.hooks import Torchao
from tests.compare.flow import int8, measure, sqnr_db

INT4 = "IntxWeightOnlyConfig(torch.int4, PerGroup(32))"
DYNAMIC = "Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, 128)
        self.gate, self.up, self.down = nn.Linear(128, 1536), nn.Linear(128, 1536), nn.Linear(1536, 128)
        self.last = nn.Linear(128, 24)
        self.up.weight.data[:, 5] *= 6
        self.up.weight.data[::50] *= 5

    def forward(self, ids):
        x = self.table(ids)
        return self.last(x + self.down(self.gate(x).sigmoid() * self.up(x)))


def quantized(model, spelling, names=None):
    model, config = copy.deepcopy(model), eval(spelling, {"torch": torch}, vars(quantization))
    quantization.quantize_(model, config, lambda _, name: name in names)
    return model


class Reader(Torchao):
    def quantization(self, reference, counterpart):
        is_quantized = hasattr(getattr(counterpart, "weight", None), "qdata")
        return tensors.quantization_of(counterpart.weight) if is_quantized else None


def measured(model, other, inputs, is_partial=False):
    """Plans go by the first of the `inputs`."""
    library, batches = Reader(), [Batch((x,)) for x in inputs]
    pairs = pair_layers(library, model, dict(other.named_modules()), {})
    models = ModuleTreePair(model, other, pairs)
    measurement = Measurement(models, len(batches))
    run = ShadowRun(
        models, build_shadows(pairs, library.candidates, library.spelling, False, {}), None, is_partial
    )
    for seed, batch in enumerate(batches):
        measurement.add(batch, seed)
        run.add(batch, seed, 1, plans=not seed)
    return {each.fqn: each for each in run.attach(measurement.layers(), measurement.output())}


@pytest.fixture
def block():
    torch.manual_seed(0)
    return Block().requires_grad_(False), torch.randint(200, (16, 16))


@pytest.mark.parametrize(("config", "name"), [(INT4, "table"), (INT4, "up"), (DYNAMIC, "up")])
def test_a_format_is_what_torchao_makes_of_its_spelling(block, config, name):
    model, ids = block
    present = quantized(model, config, [name])
    layer, weight = measured(model, present, [ids])[name], model.get_submodule(name).weight
    assert len(layer.formats) == 3 * 4 * 2 + 1
    assert layer.candidate("int4-g32").ratios.squared_error == pytest.approx(1)
    before = (present(ids) - model(ids)).square().sum()
    ours = roundings(weight, (each.weight for each in layer.formats), 1e-30)
    for each, rounded in zip(layer.formats, ours, strict=True):
        edited = quantized(model, each.spelling, [name])
        stored = edited.get_submodule(name).weight
        assert torch.equal(rounded, stored.dequantize()), each.key
        found = tensors.quantization_of(stored)
        assert dataclasses.replace(found.weight, scale=None, scale_min=None, zero_point=None) == each.weight
        assert found.input == each.activation
        zero_points = 0 if each.weight.symmetric else stored.scale.numel()
        bits = int(each.key[3]) * (weight.numel() + zero_points) + 32 * stored.scale.numel()
        assert each.weight_bytes == bits / 8
        after = (edited(ids) - model(ids)).square().sum()
        assert each.ratios.squared_error == pytest.approx(after / before, rel=0.25), each.key


def test_ratios_come_from_the_planning_batches_alone(block):
    model, ids = block
    present = quantized(model, DYNAMIC, ["up"])
    one, other = (measured(model, present, [ids, ids // step])["up"] for step in (2, 50))
    assert one.candidate("weight-only").local_sqnr_db != other.candidate("weight-only").local_sqnr_db
    assert [x.ratios for x in one.candidates + one.formats] == [
        x.ratios for x in other.candidates + other.formats
    ]


def test_a_large_model_gets_estimates_of_the_same_candidates(block):
    model, ids = block
    present = quantized(model, INT4, ["up"])
    exact, estimated = (measured(model, present, [ids], each)["up"].candidates for each in (False, True))
    assert [(x.key, x.weight_bytes) for x in exact] == [(x.key, x.weight_bytes) for x in estimated]
    assert [x.local_sqnr_db for x in estimated] == pytest.approx([x.local_sqnr_db for x in exact], abs=0.5)
    assert [x.key for x in estimated if x.local_is_exact] == ["float"]


def test_siblings_that_read_one_tensor_are_a_group(block):
    model, ids = block
    layers = measured(model, quantized(model, DYNAMIC, ["gate", "up", "down", "last"]), [ids])
    groups = {name: each.input_group for name, each in layers.items() if each.input_group}
    assert groups == {"gate": "gate", "up": "gate"}


@torch.no_grad()
def test_a_graph_gets_each_width_per_channel():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 16, 32))
    x = torch.randn(64, 8, 6, 6)
    layers = measure(model, [x], int8()).with_candidates()
    assert [each.key for each in layers["0"].formats] == [f"int{bits}-weights" for bits in (4, 5, 6, 8)]
    rounded, scales = copy.deepcopy(model), model[3].weight.abs().amax(1, keepdim=True) / 7.5
    rounded[3].weight.copy_((model[3].weight / scales).round().clamp(-8, 7) * scales)
    ratio = layers["3"].candidate("int4-weights").ratios.squared_error
    estimate_db = layers["3"].alone_sqnr_db + sqnr_db(torch.ones(1), torch.ones(1) + ratio**0.5)
    assert estimate_db == pytest.approx(sqnr_db(model(x), rounded(x)), abs=1)


def test_a_float_weight_that_layers_share_counts_once():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    other = copy.deepcopy(model)
    other[2].weight.data = other[2].weight.data.round(decimals=1)
    layers = qdqlint.compare(model, other, torch.randn(4, 16)).layers
    assert [each.weight_bytes for each in layers[:2]] == [16 * 16 * 4, 0]


def test_a_layer_that_no_planning_batch_reaches_has_formats_all_the_same(block):
    model, ids = block
    model.idle = nn.Linear(128, 8)
    idle = measured(model, quantized(model, INT4, ["up", "idle"]), [ids], is_partial=True)["idle"]
    assert not idle.candidates
    assert idle.candidate("int5-g32").ratios.squared_error == pytest.approx((15 / 31) ** 2, rel=0.15)
