"""The qconfigs that `XNNPACKQuantizer` accepts, and that XNNPACK then cannot run.

The backend states none of this in a form that could be asked: it asserts while it serializes, or refuses the
program when it is loaded. So the tests hold each limit, and the configs beside it, against a real lowering.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qdqlint.report.conversion import Conversion
from qdqlint.report.figures import QParams
from qdqlint.report.layer import Layer

INT8_WEIGHTS = "int8-weights"
"""The key of the candidate that gives a layer 8-bit weights with one scale per channel."""
_GROUP_MULTIPLE = 32


@dataclass(frozen=True, slots=True)
class Limit:
    """One kind of layer that the backend cannot run."""

    subject: str
    """Completes "XNNPACK cannot lower"."""
    reason: str
    cure: str | None = None
    """The key of a candidate that the backend does run."""


_FOUR_BIT_CONVOLUTION = Limit(
    "a convolution with 4-bit per-channel weights",
    "it has 4-bit kernels only for linear layers, so the lowering fails, or the program does not load",
    INT8_WEIGHTS,
)
_GROUPS = Limit(
    "these weight groups",
    "it takes groups only in a linear layer with dynamic inputs and 4-bit weights, and in multiples of "
    f"{_GROUP_MULTIPLE}, so the lowering fails",
    INT8_WEIGHTS,
)
_DYNAMIC_PER_TENSOR = Limit(
    "dynamic quantization with per-tensor weights",
    "its dynamic kernels need one scale per channel, so the layer stays on the portable kernels",
    "per-channel",
)
_WEIGHT_ONLY = Limit(
    "a quantized weight with float inputs",
    "it has no weight-only kernels, so the layer stays on the portable ones; quantize its inputs dynamically",
)


def xnnpack_limit(op: str, weight: QParams | None, inputs: Sequence[QParams]) -> Limit | None:
    """What keeps XNNPACK from running a convolution or a linear layer that is quantized in this way."""
    if weight is None or not (op == "linear" or op.startswith("conv")):
        return None
    if not inputs:
        return _WEIGHT_ONLY
    # Any other range, however narrow, is stored and run as int8.
    is_packed = (weight.quant_min, weight.quant_max) == (-8, 7) and weight.granularity != "per-tensor"
    if is_packed and op != "linear":
        return _FOUR_BIT_CONVOLUTION
    if weight.group_size and not (
        is_packed and inputs[0].dynamic and weight.group_size % _GROUP_MULTIPLE == 0
    ):
        return _GROUPS
    if inputs[0].dynamic:
        return _DYNAMIC_PER_TENSOR if weight.granularity == "per-tensor" else None
    if inputs[0].dtype in ("uint8", "int16"):
        return Limit(f"{inputs[0].dtype} activations", "it takes static activations only as int8")
    return None


def limits_of(conversion: Conversion) -> list[tuple[Layer, Limit]]:
    """The layers that `XNNPACKQuantizer` has quantized in a way that its backend cannot run."""
    taken = {name for each in conversion.overrides if each.dialect == "xnnpack" for name in each.taken}
    layers = (layer for layer in conversion.layers if layer.fqn in taken)
    found = ((each, xnnpack_limit(each.op, each.weight_qparams, each.input_qparams)) for each in layers)
    return [(layer, limit) for layer, limit in found if limit]
