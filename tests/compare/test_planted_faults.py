"""One fault at a random layer: that layer comes first, with that cause."""

import inspect
import itertools
import random
from pathlib import Path

import pytest
import torch

from tests.compare.architectures import (
    ARCHITECTURES,
    WIDTH,
    Attention,
    Branches,
    Head,
    Offset,
    Residual,
    channel_dim,
    draw_weights,
)
from tests.compare.flow import Prepared, int8
from tests.project import diagnostics_of, report_of
from tests.worker.scripts import text_at


class Trial:
    def __init__(self, network, seed):
        self.model, shape, self._prepared = network
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        draw_weights(self.model)
        self.calibration = [torch.randn(shape) for _ in range(2)]
        self.held_out = torch.randn(shape)
        self.factor = self.random.uniform(40, 200)
        self.per_channel = True
        self.miscalibrated = None

    def pick(self, *kinds):
        return self.random.choice(
            [each for each in self.model.named_children() if isinstance(each[1], kinds)]
        )

    def warnings(self):
        prepared = self._prepared[self.per_channel]
        graph = prepared.calibrated(self.calibration, self.model.state_dict())
        if self.miscalibrated:
            output_observer(graph, self.miscalibrated).max_val *= self.random.uniform(0.05, 0.25)
        return prepared.measure(graph, [self.calibration[0], self.held_out]).warnings()


def output_observer(graph, layer):
    (node,) = graph.graph.find_nodes(op="get_attr", target=f"{layer}.bias")
    while node.op != "call_module":
        node = next(iter(node.users))
    return graph.get_submodule(node.target)


def scale(layer, channels, factor):
    layer.weight[channels] *= factor
    layer.bias[channels] *= factor


def weight_range(trial):
    name, block = trial.pick(Residual, Branches)
    attribute = "hidden" if isinstance(block, Residual) else trial.random.choice(["left", "right"])
    layer, channel = getattr(block, attribute), trial.random.randrange(WIDTH)
    layer.weight[channel] *= 2 * trial.factor
    layer.bias[channel] = -1e5  # The channel never fires, so the activations stay even.
    trial.per_channel = False
    return f"{name}.{attribute}"


def activation_channels(trial):
    name, block = trial.pick(Residual)
    channel = trial.random.randrange(2 * WIDTH)
    scale(block.hidden, channel, trial.factor)
    block.gain[channel] = trial.factor
    return f"{name}.hidden"


def activation_outliers(trial):
    """Two channels fire only a few times in calibration, and then hugely."""
    name, block = trial.pick(Residual)
    values = block.hidden(trial.model[: int(name)](trial.calibration[0]))
    for channel in trial.random.sample(range(2 * WIDTH), 2):
        top = values.select(channel_dim(block.hidden), channel).flatten().topk(3).values
        block.hidden.bias[channel] -= top[-1]
        block.gain[channel] = factor = trial.factor * values.max() / (top[0] - top[-1]) / 2
        scale(block.hidden, channel, factor)
    return f"{name}.hidden"


def clipping(trial):
    name, _ = trial.pick(Residual)
    trial.miscalibrated = f"{name}.hidden"
    return trial.miscalibrated


def mixed_ranges(trial):
    name, block = trial.pick(Offset, Head)
    if isinstance(block, Offset):
        block.offset *= trial.factor
        return f"{name}.add"
    scale(block.boxes, slice(None), 4 * trial.factor)
    return f"{name}.cat"


def mask_constant(trial):
    name, block = trial.pick(Attention)
    constant = trial.random.choice([-1e4, -1e9, torch.finfo(torch.float32).min])
    block.mask.copy_(torch.full_like(block.mask, constant).triu(1))
    return f"{name}.add"


def shared_observer(trial):
    name, block = trial.pick(Branches)
    scale(block.left, slice(None), trial.factor)
    block.gain[:WIDTH] = trial.factor
    return f"{name}.right"


FAULTS = (
    weight_range,
    activation_channels,
    activation_outliers,
    clipping,
    mixed_ranges,
    mask_constant,
    shared_observer,
)
NEEDS = {mask_constant: Attention, shared_observer: Branches}


@pytest.fixture(scope="module")
def networks():
    def network(model, shape):
        prepared = {each: Prepared(model, torch.randn(shape), int8(each)) for each in (False, True)}
        return model, shape, prepared

    return [network(*build()) for build in ARCHITECTURES]


@torch.no_grad()
def planted(networks, plant, seed):
    """A trial with that fault, and the layer and the cause that it should be given."""
    suited = [each for each in networks if any(isinstance(b, NEEDS.get(plant, Head)) for b in each[0])]
    trial = Trial(suited[seed % len(suited)], seed)
    return trial, (plant(trial), plant.__name__.replace("_", "-"))


@torch.no_grad()
def test_the_faulty_layer_comes_first_with_its_cause(networks):
    misses = []
    for seed, plant in zip(range(100), itertools.cycle(FAULTS)):
        trial, expected = planted(networks, plant, seed)
        found = [(each.layer, each.cause.kind) for each in trial.warnings()]
        if found[:1] != [expected]:
            misses.append((seed, expected, found))
    print(f"{100 - len(misses)} of 100; missed: {misses}")
    assert len(misses) <= 5


SCRIPT = """
import dataclasses, torch
from architectures import {architecture}
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

{output_observer}
model, _ = {architecture}()
state, calibration, held_out = torch.load("planted.pt")
model.eval().load_state_dict(state)

config = xnnpack.get_symmetric_quantization_config(is_per_channel={trial.per_channel})
observer = MinMaxObserver.with_args(eps=2**-12)
spec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=observer)
config = dataclasses.replace(config, input_activation=spec, output_activation=spec)
quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
# These models have no batch norm, and tracing its patterns takes seconds.
quantizer.SUPPORTED_PATTERNS = [each for each in quantizer.SUPPORTED_PATTERNS if "bn" not in each.name]
prepared = prepare_pt2e(torch.export.export(model, (held_out,)).module(), quantizer)
with torch.no_grad():
    for batch in calibration:
        prepared(batch)
    if layer := {trial.miscalibrated!r}:
        output_observer(prepared, layer).max_val *= 0.15
    convert_pt2e(prepared)(held_out)
"""


@pytest.mark.parametrize(("seed", "plant"), list(enumerate(FAULTS)))
def test_each_kind_of_fault_is_found_on_its_line_in_a_real_script(project, networks, seed, plant):
    trial, (layer, cause) = planted(networks, plant, seed)
    architecture = ARCHITECTURES[[each[0] for each in networks].index(trial.model)].__name__
    torch.save((trial.model.state_dict(), trial.calibration, trial.held_out), project.root / "planted.pt")
    project.write("architectures.py", Path(__file__).with_name("architectures.py").read_text())
    helper = inspect.getsource(output_observer)
    project.write(
        "quantize.py", SCRIPT.format(architecture=architecture, trial=trial, output_observer=helper)
    )

    session = project.analyze()
    assert report_of(session).failure is None, project.output
    first = diagnostics_of(session)[0].findings[0]
    assert (first.code, first.severity, first.layer, first.cause.kind) == (
        "low-sqnr",
        "warning",
        layer,
        cause,
    )
    name = layer.partition(".")[2]
    assert {"add": " + self.", "cat": "torch.cat("}.get(name, f"self.{name}, ") in text_at(first.location)


@torch.no_grad()
def test_the_same_models_without_a_fault_get_no_warning(networks):
    for seed in range(24):
        trial = Trial(networks[seed % len(networks)], seed)
        trial.per_channel = seed >= 12
        assert trial.warnings() == [], seed
