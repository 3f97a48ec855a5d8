"""KL divergence, perplexity and padding, against plain torch."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import qdqlint
from qdqlint.fixes.effects import measured_effect
from qdqlint.fixes.estimates import Estimator
from qdqlint.report import Conversion, Error, Inputs, Output, Report
from qdqlint.rules.fix_types import SetConfig
from qdqlint.worker.compare.padding import mask_among
from tests.compare.flow import Prepared, sqnr_db

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
VOCABULARY = 50


class Decoder(nn.Module):
    """Each position sees the mean of those up to it. `shift` adds one number to all logits."""

    def __init__(self, depth=4):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(depth))
        self.shift = nn.Linear(32, 8)
        self.head = nn.Linear(32, VOCABULARY)
        self.shift.weight.data *= 30

    def forward(self, input_ids, attention_mask=None, labels=None):
        x = self.embedding(input_ids)
        x = x + x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]
        for index, block in enumerate(self.blocks):
            x = x + block(x).tanh() / 1.5**index
        logits = self.head(x) + self.shift(x).sum(-1, keepdim=True)
        if labels is None:
            return logits
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


def rounded(model, names, bits=5):
    quantized = copy.deepcopy(model)
    for name in names:
        weight = quantized.get_submodule(name).weight
        step = weight.abs().max() / (2 ** (bits - 1) - 1)
        weight.copy_((weight / step).round() * step)
    return quantized


def divergence(want, got):
    want, got = (each.detach().double().flatten(0, -2).log_softmax(1) for each in (want, got))
    return functional.kl_div(got, want, reduction="batchmean", log_target=True).item()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Decoder().eval().requires_grad_(False)


@pytest.fixture
def ids(model):
    return torch.randint(1, VOCABULARY, (8, 24))


def test_impact_is_a_share_of_the_divergence_and_ignores_a_shift(model, ids):
    names = ["embedding", *(f"blocks.{index}" for index in range(4)), "shift", "head"]
    result = qdqlint.compare(model, rounded(model, names), ids)
    output, want = result.run.output, model(ids)
    alone = {name: rounded(model, [name])(ids) for name in names}

    assert output.loss == "kl"
    assert output.kl_divergence == pytest.approx(divergence(want, rounded(model, names)(ids)), rel=1e-4)
    assert output.float_perplexity == pytest.approx(math.exp(model(ids, labels=ids)[0]), rel=1e-4)
    for name, got in alone.items():
        assert result[name].alone_kl == pytest.approx(divergence(want, got), rel=0.3, abs=1e-8)
        assert result[name].alone_sqnr_db == pytest.approx(sqnr_db(want, got), abs=3)
    assert result["shift"].alone_sqnr_db < result["head"].alone_sqnr_db - 10
    assert result["shift"].impact < 1e-4
    assert not all(result[name].alone_is_exact for name in names)


@pytest.mark.parametrize("told_by", ["mask", "position", "labels"])
def test_padding_and_the_loss_are_left_out(model, ids, told_by):
    real = torch.arange(24) < torch.tensor([24, 3, 5, 9, 2, 4, 20, 6])[:, None]
    ids, labels = ids * real, ids.masked_fill(~real, -100)
    model.embedding.weight[0] *= 0.01  # Padding is rounded away, and would look far worse.
    quantized = rounded(model, ["embedding", "blocks.0"])
    batch = {
        "mask": {"input_ids": ids, "attention_mask": real.long(), "labels": labels},
        "position": (ids, real),
        "labels": {"input_ids": ids, "labels": labels},
    }[told_by]
    result = qdqlint.compare(model, quantized, batch)
    output, want, got = result.run.output, model(ids)[real], quantized(ids)[real]

    assert len(output.parts) == 1
    assert output.sqnr_db == pytest.approx(sqnr_db(want, got), abs=0.01)
    assert output.kl_divergence == pytest.approx(divergence(want, got), rel=1e-4)
    assert output.next_token_agreement == pytest.approx((want.argmax(1) == got.argmax(1)).double().mean())
    assert output.perplexity == pytest.approx(math.exp(quantized(ids, labels=labels)[0]), rel=1e-4)
    local = sqnr_db(model.embedding(ids[real]), quantized.embedding(ids[real]))
    assert result["embedding"].local_sqnr_db == pytest.approx(local, abs=0.01)
    assert result["embedding"].propagated_sqnr_db == pytest.approx(local, abs=0.01)


class Encoder(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 32), nn.Embedding(32, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.head = head

    def forward(self, ids, padded):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.head(self.layer(x, src_key_padding_mask=padded))


@pytest.mark.parametrize("width", [32, VOCABULARY])
def test_an_encoder_has_padding_but_no_next_token(ids, width):
    model = Encoder(nn.Linear(32, width)).eval().requires_grad_(False)
    real = torch.arange(24) < torch.arange(3, 19, 2)[:, None]
    inputs, quantized = (ids % 32 * real, ~real), rounded(model, ["tokens", "head"])
    output = qdqlint.compare(model, quantized, inputs).run.output
    assert output.sqnr_db == pytest.approx(sqnr_db(model(*inputs)[real], quantized(*inputs)[real]), abs=0.01)
    assert output.loss == ("kl" if width == VOCABULARY else "squared-error")
    assert output.perplexity is None


def test_other_zeros_and_ones_are_no_padding(ids):
    segments = (torch.arange(24) >= torch.arange(3, 19, 2)[:, None]).long()
    assert mask_among({"0": ids, "1": segments}) is None
    assert mask_among({"x": ids[:, :8], "mask": torch.ones(8, 8).tril()}) is None
    assert mask_among({"x": ids, "mask": torch.rand(8, 24) < 0.5}) is None


def test_a_graph_is_steered_by_divergence_or_by_squared_error(model, ids):
    prepared = Prepared(model, ids)
    measured = prepared.measure(prepared.calibrated([ids]), [ids])
    output, layers = measured.run.output, measured.with_candidates()
    assert output.kl_divergence == pytest.approx(divergence(model(ids), measured.converted(ids)), rel=0.01)
    assert output.float_perplexity == pytest.approx(math.exp(model(ids, labels=ids)[0]), rel=1e-4)

    conversion = Conversion("pt2e", None, output=output, layers=tuple(layers.values()))
    shift, head = layers["shift"], layers["head"]
    for loss, worse, better in (("kl", head, shift), ("squared-error", shift, head)):
        estimator = Estimator(conversion, 0, loss)
        gains = [estimator.swap(each, each.candidate("float")).gain for each in (worse, better)]
        assert gains[0] > 10 * gains[1]
    assert head.candidate("float").output_kl == pytest.approx(output.kl_divergence * (1 - head.impact))


def test_a_fix_helps_if_it_lowers_the_divergence():
    def report(decibels, nats):
        output = Output(Error(decibels), kl_divergence=nats, loss="kl")
        return Report("", (Conversion("torchao", None, output=output, inputs=Inputs("script", 1)),))

    fix = SetConfig(0, everywhere=("int8",))
    better = measured_effect(fix, report(16, 0.3), report(15, 0.2))
    assert (better.objection, better.text) == (None, "KL 0.3 → 0.2, output 16.0 → 15.0 dB, +0.0 KB")
    assert "does not help" in measured_effect(fix, report(16, 0.3), report(19, 0.31)).objection
