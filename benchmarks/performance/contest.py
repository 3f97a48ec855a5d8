"""A model that PT2E has converted, and qdqlint's comparison of it as the worker makes it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from qdqlint.report import Conversion
from qdqlint.report.messages import MEASURES, Measure, MeasureSettings
from qdqlint.worker.analysis.analysis import Analysis
from qdqlint.worker.analysis.script_state import script_state_set_aside
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.flows.graphs.graph import SwitchableGraph, observers_by_node
from qdqlint.worker.flows.pt2e.conversion import Pt2ePreparation, conversion_of


class Converted:
    """What the user's script has made, which no contestant is charged for."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, calibration: Sequence[Tensor]) -> None:
        quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
        exported = torch.export.export(model.eval(), (calibration[0],)).module()
        self.float_model = copy.deepcopy(exported)
        self._preparation = Pt2ePreparation(exported, quantizer)
        prepared = prepare_pt2e(exported, quantizer)
        self._preparation.overrides.find_nodes(prepared)
        for batch in calibration:
            prepared(batch)
        self._observers = observers_by_node(prepared)
        self.quantized_model = convert_pt2e(copy.deepcopy(prepared))
        self._unfolded = convert_pt2e(prepared, fold_quantize=False)

    def captured(self) -> CapturedConversion:
        graph = SwitchableGraph(self._unfolded, self._observers)
        return conversion_of(graph, self._preparation, self._unfolded)

    def analyze(self, inputs: Iterable[Tensor], measures: tuple[Measure, ...] = MEASURES) -> Conversion:
        """From the copy of the graph to the report, with the recording of every batch."""
        with script_state_set_aside():
            analysis = Analysis(
                self.captured(), 1, MeasureSettings(0, measures=measures), "layers", lambda *_: None
            )
            analysis.start()
            for x in inputs:
                analysis.offer(Batch((x,)).cloned())
            analysis.finish()
        return analysis.result
