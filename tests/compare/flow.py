"""The PT2E flow in this process, for tests that need hundreds of conversions or the converted graph."""

import copy
import dataclasses

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from qdqlint.report import Inputs, Report
from qdqlint.rules import low_sqnr
from qdqlint.rules.finding import Finding
from qdqlint.settings import Settings
from qdqlint.worker.compare.measure import Measurement
from qdqlint.worker.compare.shadows import ShadowRun
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.graphs.graph import SwitchableGraph, observers_by_node
from qdqlint.worker.flows.pt2e.conversion import Pt2ePreparation, conversion_of


def int8(per_channel=True, observer=MinMaxObserver):
    config = get_symmetric_quantization_config(is_per_channel=per_channel)
    spec = dataclasses.replace(
        config.input_activation, observer_or_fake_quant_ctr=observer.with_args(eps=2**-12)
    )
    return dataclasses.replace(config, input_activation=spec, output_activation=spec)


class Prepared:
    """Exported and prepared once, which is the slow part."""

    def __init__(self, model, example, config=None):
        quantizer = XNNPACKQuantizer().set_global(config or int8())
        # These models have no batch norm, and tracing its patterns takes seconds for each one.
        quantizer.SUPPORTED_PATTERNS = [
            each for each in quantizer.SUPPORTED_PATTERNS if "bn" not in each.name
        ]
        exported = torch.export.export(model.eval(), (example,)).module()
        self._preparation = Pt2ePreparation(exported, quantizer)
        self._graph = prepare_pt2e(exported, quantizer)

    @torch.no_grad()
    def calibrated(self, inputs, state=()):
        graph = copy.deepcopy(self._graph)
        tensors = graph.state_dict()
        for name in state:
            tensors[name].copy_(state[name])
        for x in inputs:
            graph(x)
        return graph

    def measure(self, calibrated, inputs):
        observers = observers_by_node(calibrated)
        converted = convert_pt2e(calibrated, fold_quantize=False)
        captured = conversion_of(SwitchableGraph(converted, observers), self._preparation, converted)
        return Measured(captured, inputs)


class Measured:
    def __init__(self, captured, inputs):
        self.converted, self.models = captured.quantized, captured.models
        self._batches = [Batch((x,)) for x in inputs]
        measurement = Measurement(self.models, len(inputs))
        for batch in self._batches:
            measurement.add(batch)
        measurement.confirm(self._batches)
        self.run = dataclasses.replace(
            captured.description,
            output=measurement.output(),
            layers=measurement.layers(),
            notes=tuple(measurement.notes()),
            inputs=Inputs("argument", held_out=len(inputs)),
            calibration=None,
        )
        self.layers = self.run.layers_by_name()

    def warnings(self):
        findings = low_sqnr.check(Report("script.py", (self.run,)), Settings())
        return sorted((each for each in findings if each.severity == "warning"), key=Finding.rank)

    def with_candidates(self):
        shadows = ShadowRun(self.models, self.models.shadows({}), None)
        shadows.calibrate(self._batches)
        for seed, batch in enumerate(self._batches):
            shadows.add(batch, seed, len(self._batches))
        return {layer.fqn: layer for layer in shadows.attach(self.run.layers, self.run.output)}


def measure(model, inputs, config=None):
    prepared = Prepared(model, inputs[0], config)
    return prepared.measure(prepared.calibrated(inputs), inputs)


def sqnr_db(reference, other):
    reference, other = reference.detach().double(), other.detach().double()
    return 20 * torch.log10(reference.norm() / (reference - other).norm()).item()
