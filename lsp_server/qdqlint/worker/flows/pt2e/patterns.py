"""Exports XNNPACKQuantizer's patterns once, in the warm worker, for every run that it forks.

The quantizer exports the same twelve conv + batch norm patterns for each static config that it applies, which
is most of the time of a small script.
"""

from __future__ import annotations

import copy
import sys
import warnings
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import fx

from qdqlint.worker.capture.patching import wrap_if_present

_ANNOTATORS = "executorch.backends.xnnpack.quantizer.xnnpack_quantizer_utils"


def export_ahead() -> None:
    # With a GPU the patterns are exported there too, and CUDA does not survive a fork.
    if (annotators := sys.modules.get(_ANNOTATORS)) and not torch.cuda.device_count():
        _export_all(annotators)


@cache
def _export_all(annotators: ModuleType) -> None:
    wrap_if_present(annotators, "_get_aten_graph_module_for_pattern", partial(_exporting, {}))
    nothing = fx.Graph()
    nothing.output(())
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        for name, annotate in getattr(annotators, "OP_TO_ANNOTATOR", {}).items():
            if "_bn" in name:
                annotate(fx.GraphModule({}, nothing), None)
    _end_tqdm_monitor()


def _end_tqdm_monitor() -> None:
    """Export's hidden progress bar starts this thread, which forbids a fork. The next bar restarts it."""
    if (tqdm := sys.modules.get("tqdm")) and (monitor := getattr(tqdm.tqdm, "monitor", None)):
        monitor.exit()
        tqdm.tqdm.monitor = None


def _exporting(known: dict[Any, Any], real: Any, pattern: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    function = getattr(pattern, "fn", None)
    if kwargs or not isinstance(function, FunctionType):
        return real(pattern, inputs, *args, **kwargs)
    captured = tuple(cell.cell_contents for cell in function.__closure__ or ())
    key = (function.__code__, captured, tuple(tensor.shape for tensor in inputs), args)
    if key not in known:
        known[key] = real(pattern, inputs, *args)
    return copy.deepcopy(known[key])  # The matcher rewrites its pattern.
