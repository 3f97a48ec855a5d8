"""The sizes of a quantized model, and its ops in float, in every flow."""

import io
import weakref

import pytest
import torch
from torch import nn

from qdqlint.report.json_form import conversion_to_json
from qdqlint.rules.summary import breakdown, headline
from qdqlint.worker.analysis.saved_size import saved_size
from tests.worker.scripts import runs_of, told

SAVED = """
import io

def saved(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    tell(file.tell())
"""
TORCHAO = """
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, quantize_

for how in (IntxWeightOnlyConfig(torch.int4, PerGroup(32)), Int8WeightOnlyConfig()):
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False)).bfloat16()
    quantize_(model, how)
    model(torch.randn(4, 1024).bfloat16())
    saved(model)
"""
STATIC = """
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx as qfx

class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.relu, self.middle, self.last = nn.Linear(64, 64), nn.ReLU(), middle, nn.Linear(64, 8)

    def forward(self, x):
        x = self.relu(self.first(x.softmax(1))) + x
        return self.last(self.middle(x).view(x.size(0), -1)).tanh()

class Smooth(nn.Module):
    def forward(self, x):
        return F.softplus(x).cos()

batches = noise(4, 64)

def traced(middle, convert=qfx.convert_fx):
    prepared = qfx.prepare_fx(Net(middle).eval(), tq.get_default_qconfig_mapping("x86"), (batches[0],))
    prepared(batches[0])
    return convert(prepared)

def eager(*middle):
    model = nn.Sequential(tq.QuantStub(), nn.Linear(64, 64), *middle, nn.Linear(64, 8), tq.DeQuantStub())
    model.qconfig = tq.get_default_qconfig("x86")
    prepared = tq.prepare(model.eval().append(nn.Softmax(1)))
    prepared(batches[0])
    return tq.convert(prepared)

def plain(middle):
    return nn.Sequential(nn.Tanh(), nn.Linear(64, 64), nn.ReLU(), middle, nn.Linear(64, 8), nn.Softmax(1))

saved(quantize(plain(nn.Hardswish()), batches, inductor()))
saved(quantize(Net(Smooth()), batches))
saved(quantize(plain(nn.Flatten()), batches))
saved(quantize(Net(Smooth()), batches, xnnpack(is_dynamic=True, is_per_channel=True)))
saved(traced(Smooth()))
saved(traced(Smooth(), qfx.convert_to_reference_fx))
saved(traced(nn.Identity()))
saved(eager(tq.DeQuantStub(), Smooth(), tq.QuantStub()))
saved(eager())
saved(tq.quantize_dynamic(Net(Smooth())))
"""


def file_size(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell()


def test_shared_storage_is_saved_once_and_whole():
    model = nn.Sequential(nn.Embedding(500, 64), nn.BatchNorm1d(64), nn.Linear(64, 500))
    untied = saved_size(model)[0]
    assert untied == pytest.approx(file_size(model), rel=0.005)

    model[2].weight = model[0].weight
    assert untied - saved_size(model)[0] == pytest.approx(500 * 64 * 4, rel=0.005)
    model.register_buffer("view", torch.zeros(100_000)[:2])
    model.register_buffer("scratch", torch.zeros(100_000), persistent=False)
    assert saved_size(model)[0] == pytest.approx(file_size(model), rel=0.005)


def test_weights_that_are_unpacked_to_be_saved_do_not_pile_up():
    unpacked, alive = [], []

    class Packed(nn.Module):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            alive.append(sum(each() is not None for each in unpacked))
            state[f"{prefix}weight"] = weight = torch.empty(1 << 25, dtype=torch.int8)
            unpacked.append(weakref.ref(weight))

    assert saved_size(nn.Sequential(*(Packed() for _ in range(4))))[1] == {"int8": 1 << 27}
    assert alive == [0, 0, 0, 0]


def test_int4_is_packed_smaller_than_int8_and_saved_larger(project):
    int4, int8 = runs = runs_of(project, SAVED + TORCHAO)
    entries = list(map(conversion_to_json, runs))
    assert [each["saved_bytes"] for each in entries] == pytest.approx(told(project.output), rel=0.001)
    assert [each["packed_bytes"] for each in entries] == [2**19 + 4 * 2**15, 2**20 + 4 * 2**10]
    assert headline(int4)[-2:] == ["640.0 KB packed", "1.1 MB saved"]
    assert "each int4 weight takes a whole byte" in dict(breakdown(int4))["saved size"]
    assert breakdown(int8) == []


def test_saved_sizes_and_ops_in_float_of_the_static_flows(project):
    runs = runs_of(project, SAVED + STATIC)
    assert [run.inventory.saved_bytes for run in runs] == pytest.approx(told(project.output), rel=0.02)

    float_weights = 4 * (64 * 64 + 64 * 8)
    assert [run.inventory.unused_bytes for run in runs[4:]] == [0] * 6
    assert runs[2].inventory.unused_bytes in (0, float_weights)  # Some releases of torchao drop them.
    assert bool(runs[2].inventory.unused_bytes) == (runs[2].inventory.saved_bytes > float_weights)

    smooth = {"softplus": ("middle",), "cos": ("middle",)}
    assert [{each.op: each.modules for each in run.inventory.float_ops} for run in runs] == [
        *({"hardswish": ("3",)}, smooth, {}, {}),
        *(smooth, smooth, {}),
        *({"softplus": ("3",), "cos": ("3",)}, {}, {}),
    ]


def test_a_model_that_cannot_be_saved_says_why(project):
    body = """
    class Net(nn.Sequential):
        def get_extra_state(self):
            return lambda: None

    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    quantize_(model := Net(nn.Linear(8, 8)), Int8WeightOnlyConfig())
    model(torch.randn(2, 8))
    """
    (run,) = runs_of(project, body)
    assert (run.inventory.saved_bytes, run.output.sqnr_db > 30) == (None, True)
    assert any(note.startswith("The saved size is not measured: ") for note in run.notes)


RECURRENT = """
class Net(nn.Module):
    def __init__(self, rnn, result):
        super().__init__()
        self.first, self.rnn, self.result = nn.Linear(64, 16), rnn, result

    def forward(self, x):
        return self.result(self.rnn(self.first(x)))

batches = noise(4, 64)
for net in (
    Net(nn.GRU(16, 8, bidirectional=True), lambda found: found[0]),
    Net(nn.LSTM(16, 8, 2), lambda found: found[1][0] + found[0][-1]),
    Net(nn.GRUCell(16, 8), lambda found: found),
):
    quantize(net.eval(), batches)
    tell(sum(4 * each.numel() for each in net.rnn.parameters() if each.dim() == 2))
"""


def test_a_recurrent_layer_that_pt2e_leaves_in_float_counts_in_the_packed_size(project):
    runs = runs_of(project, RECURRENT)
    sizes = [[x.weight_bytes for x in run.layers if x.weight_bytes and not x.quantized] for run in runs]
    assert sizes == [[each] for each in told(project.output)]
