"""What lets a comparison grow: merging, reading in bulk, spot checks, and giving up what does not fit."""

import dataclasses
import pickle
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from benchmarks.brute_force import output_errors
from qdqlint.report import Output
from qdqlint.worker.compare import memory_budget, transfers
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.shadows import ShadowRun
from qdqlint.worker.compare.tensors import Batch
from tests.compare.flow import measure, sqnr_db


class Masked(nn.Module):
    """Has all that makes a sum take a second look: a mask, two inputs, and inputs that get clipped."""

    def __init__(self):
        super().__init__()
        self.scores, self.mix = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("mask", torch.zeros(16).masked_fill(torch.arange(16) > 11, -1e4))

    def forward(self, x):
        return x + self.mix((self.scores(x) + self.mask).softmax(-1))


@cache
def models_of(blocks):
    torch.manual_seed(0)
    return measure(nn.Sequential(*(Masked() for _ in range(blocks))), [torch.randn(8, 16)]).models


def batches(count):
    generator = torch.Generator().manual_seed(1)
    return [Batch((2 * torch.randn(8, 16, generator=generator),)) for _ in range(count)]


def measured(models, seeds, **options):
    measurement, inputs = Measurement(models, 6, **options), batches(6)
    for seed in seeds:
        measurement.add(inputs[seed], seed)
    return measurement


def figures(measurement):
    """All but those that come from a sample of the values."""

    def numbers(value):
        if dataclasses.is_dataclass(value):
            names = {each.name for each in dataclasses.fields(value)} - {"bulk", "distribution"}
            value = tuple(getattr(value, name) for name in sorted(names))
        if isinstance(value, tuple):
            return [number for each in value for number in numbers(each)]
        return [value] if isinstance(value, int | float) else []

    return numbers((measurement.output(), *measurement.layers()))


class Relay:
    """A rank group whose other ranks have sent their values already."""

    def __init__(self, sent=()):
        self.sent = list(sent)

    def gather(self, value):
        self.sent.insert(0, pickle.dumps(value))
        return list(map(pickle.loads, self.sent))


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_any_split_among_ranks_merges_to_the_figures_of_one(owners):
    models, sent = models_of(1), []
    for rank in (2, 1):
        relay = Relay()
        measured(models, [seed for seed in range(6) if owners[seed] == rank]).merge_ranks(relay)
        sent += relay.sent
    merged = measured(models, [seed for seed in range(6) if owners[seed] == 0])
    merged.merge_ranks(Relay(sent))
    whole = measured(models, range(6))
    assert figures(merged) == pytest.approx(figures(whole), rel=1e-5)
    assert merged.notes() == whole.notes()


class Accelerator(TorchFunctionMode):
    """Takes every tensor for one on a device unless it came from `.cpu()`, and counts the reads that wait."""

    READS = frozenset({"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__"})

    def __init__(self):
        self.waits = 0

    @staticmethod
    def is_on_host(tensor):
        return getattr(tensor, "was_copied", False)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        tensors = [each for each in torch.utils._pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
        is_host_work = any(map(self.is_on_host, tensors))
        selects = name == "__getitem__" and any(each.dtype == torch.bool for each in tensors[1:])
        self.waits += (name in self.READS or selects) and not is_host_work
        result = function(*args, **(kwargs or {}))
        if name == "cpu":
            result = result.clone()
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, torch.Tensor) and (is_host_work or name == "cpu"):
                each.was_copied = True
        return result


def test_a_device_is_waited_for_as_often_however_deep_the_model_is(monkeypatch):
    pairs = models_of(1), models_of(4)
    expected = [figures(measured(models, range(2))) for models in pairs]
    monkeypatch.setattr(transfers, "is_on_host", Accelerator.is_on_host)
    waits = []
    for models, on_the_cpu in zip(pairs, expected, strict=True):
        with Accelerator() as device:
            measurement = measured(models, range(2))
        waits.append(device.waits)
        assert figures(measurement) == pytest.approx(on_the_cpu, rel=1e-6)
    assert 0 < waits[0] == waits[1]


@pytest.mark.parametrize(("free", "lost"), [(12_000, ["Impact"]), (1_000, ["Impact", "Propagated error"])])
def test_what_does_not_fit_is_given_up_and_said(monkeypatch, free, lost):
    models = models_of(1)
    whole = measured(models, range(2))
    monkeypatch.setattr(memory_budget, "free_bytes", lambda device, limit_mb: free)
    tight = measured(models, range(2))
    tight.confirm(batches(2))
    assert [note.partition(" is not measured: it would take")[0] for note in tight.notes()] == lost
    assert tight.output() == whole.output()
    for layer, full in zip(tight.layers(), whole.layers(), strict=True):
        assert (layer.local, layer.weight, layer.impact) == (full.local, full.weight, None)
        assert layer.propagated == (None if "Propagated error" in lost else full.propagated)


def test_candidates_have_the_same_local_error_without_probes():
    models, batch = models_of(1), Batch((torch.randn(2048, 16),))
    found = models.shadows({})
    ShadowRun(models, found, None).calibrate([batch])

    def local_errors(add):
        shadows = ShadowRun(models, found, None)
        add(shadows)
        return [
            each.local_sqnr_db
            for layer in shadows.attach(models.layers, Output())
            for each in layer.candidates
        ]

    with_probes = local_errors(lambda shadows: shadows.add(batch, 0, 1))
    assert len(with_probes) > 10
    assert local_errors(lambda shadows: shadows.add_without_probes(batch, 0)) == with_probes


def test_over_many_batches_spot_checks_give_a_marked_estimate_near_brute_force():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    inputs = [torch.randn(16, 16) for _ in range(24)]
    found = measure(model, inputs)
    errors = {
        module: error
        for (module, _, _), error in output_errors(found.converted, [(x,) for x in inputs]).items()
    }
    worst = max(found.run.layers, key=lambda layer: layer.impact)
    output = torch.cat([model(x) for x in inputs])
    assert worst.fqn == max(errors, key=errors.get)
    assert not worst.alone_is_exact
    truth = sqnr_db(output, output + (errors[worst.fqn] / output.numel()) ** 0.5)
    assert worst.alone_sqnr_db == pytest.approx(truth, abs=0.5)
