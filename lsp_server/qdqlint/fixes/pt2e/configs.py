"""The expression for a `QuantizationConfig`: the user's own, changed by some candidates."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from qdqlint.fixes.custom import custom_config
from qdqlint.fixes.plan import Keys
from qdqlint.fixes.pt2e.definitions import OBSERVERS, WITH_ACTIVATIONS, WITH_WEIGHTS, percentile_observer
from qdqlint.fixes.workspace import Code, Definition, NotEditableError
from qdqlint.report.layer import CUSTOM
from qdqlint.source.edits import Import
from qdqlint.source.ranges import callee


@dataclass(frozen=True)
class Factory:
    """A library function that makes configs, and the arguments by which it offers some candidates itself."""

    name: Import
    parameters: tuple[str, ...]
    switches: dict[str, dict[str, bool]]


_SYMMETRIC = ("is_per_channel", "is_qat", "is_dynamic", "act_qmin", "act_qmax", "weight_qmin", "weight_qmax")
_SYMMETRIC_SWITCHES = {
    "per-channel": {"is_per_channel": True},
    "per-tensor": {"is_per_channel": False},
    "dynamic": {"is_per_channel": True, "is_dynamic": True},
}
XNNPACK = "executorch.backends.xnnpack.quantizer.xnnpack_quantizer"
X86 = "torchao.quantization.pt2e.quantizer.x86_inductor_quantizer"
ARM_A8W8 = Import("executorch.backends.arm.quantizer", "get_symmetric_quantization_config")
ARM_A16W8 = Import("executorch.backends.arm.quantizer", "get_symmetric_a16w8_quantization_config")
_FACTORIES = {
    "xnnpack": [
        Factory(Import(XNNPACK, "get_symmetric_quantization_config"), _SYMMETRIC, _SYMMETRIC_SWITCHES)
    ],
    "arm": [
        Factory(ARM_A8W8, (*_SYMMETRIC, "eps"), _SYMMETRIC_SWITCHES),
        Factory(ARM_A16W8, (*_SYMMETRIC[:3], *_SYMMETRIC[5:], "epsilon"), _SYMMETRIC_SWITCHES),
    ],
    "x86": [
        Factory(
            Import(X86, "get_default_x86_inductor_quantization_config"),
            ("is_qat", "is_dynamic", "reduce_range"),
            {"dynamic": {"is_dynamic": True}},
        )
    ],
}

_TORCH = Import("torch")
_Step = tuple[Definition, str, tuple[Import | Definition, ...]]


def _step(helper: Definition, arguments: str, *names: str) -> _Step:
    return (
        helper,
        arguments,
        (*(Import(OBSERVERS, name) for name in names), *[_TORCH] * ("torch." in arguments)),
    )


_PER_CHANNEL = _step(
    WITH_WEIGHTS,
    "PerChannelMinMaxObserver.with_args(eps=2**-12), qscheme=torch.per_channel_symmetric, ch_axis=0",
    "PerChannelMinMaxObserver",
)
_DYNAMIC = _step(
    WITH_ACTIVATIONS,
    "PlaceholderObserver, is_dynamic=True, qscheme=torch.per_tensor_affine",
    "PlaceholderObserver",
)
_GROUPS: _Step = (
    WITH_WEIGHTS,
    "AffineQuantizedMinMaxObserver.with_args(target_dtype=torch.int8, mapping_type=MappingType.SYMMETRIC, "
    "granularity=PerGroup(32)), qscheme=None, quant_min=-8, quant_max=7",
    (
        _TORCH,
        Import(f"{OBSERVERS}._affine_quantization", "AffineQuantizedMinMaxObserver"),
        Import(OBSERVERS, "MappingType"),
        Import(OBSERVERS, "PerGroup"),
    ),
)
_STEPS: dict[str, _Step] = {
    "per-channel": _PER_CHANNEL,
    "per-tensor": _step(
        WITH_WEIGHTS,
        "MinMaxObserver.with_args(eps=2**-12), qscheme=torch.per_tensor_symmetric",
        "MinMaxObserver",
    ),
    "dynamic": _DYNAMIC,
    "int4-groups": _GROUPS,
    "weight-only": _step(
        WITH_ACTIVATIONS, "PlaceholderObserver, dtype=torch.float32, is_dynamic=False", "PlaceholderObserver"
    ),
    "min-max": _step(WITH_ACTIVATIONS, "MinMaxObserver.with_args(eps=2**-12)", "MinMaxObserver"),
    "histogram": _step(WITH_ACTIVATIONS, "HistogramObserver.with_args(eps=2**-12)", "HistogramObserver"),
    "percentile": (
        WITH_ACTIVATIONS,
        "PercentileObserver.with_args(eps=2**-12)",
        (percentile_observer(OBSERVERS),),
    ),
    "symmetric": _step(WITH_ACTIVATIONS, "qscheme=torch.per_tensor_symmetric"),
    "affine": _step(WITH_ACTIVATIONS, "qscheme=torch.per_tensor_affine"),
    "int16": _step(
        WITH_ACTIVATIONS,
        "MinMaxObserver.with_args(eps=2**-20), dtype=torch.int16, quant_min=-32767, quant_max=32767, "
        "qscheme=torch.per_tensor_symmetric",
        "MinMaxObserver",
    ),
}
_IMPLIED = {"dynamic": ("per-channel",), "weight-only": ("per-channel",), "int4-groups": ("dynamic",)}


def factory_of(expression: ast.expr, dialect: str) -> Factory | None:
    """The factory that `expression` calls, if its arguments are plain enough to be changed."""
    if not isinstance(expression, ast.Call):
        return None
    factory = next(
        (each for each in _FACTORIES.get(dialect, ()) if each.name.name == callee(expression)), None
    )
    unpacks = any(isinstance(each, ast.Starred) for each in expression.args)
    return None if unpacks or any(each.arg is None for each in expression.keywords) else factory


def split_keys(keys: Keys, factory: Factory | None, dialect: str) -> tuple[dict[str, str], list[str]]:
    """The factory's arguments to set, and the candidates that are left to spell."""
    steps = dict.fromkeys(step for key in keys for step in (*_IMPLIED.get(key, ()), key) if step != "default")
    if dialect == "x86":  # Its weights are per-channel as it comes.
        steps = {step: None for step in steps if step != "per-channel" or step in keys}
    offered = factory.switches if factory else {}
    switches = {name: str(value) for step in steps for name, value in offered.get(step, {}).items()}
    return switches, [step for step in steps if step not in offered]


def changed(config: Code, steps: list[str], candidates: str | None, path: str) -> Code:
    """`candidates` is the setting of that name, and `path` the file that the code goes into."""
    for key in steps:
        if key.startswith(CUSTOM):
            config = custom_config(key, candidates, path)
        elif key in _STEPS:
            helper, arguments, needs = _STEPS[key]
            config = config.inside(f"{helper.name}(", f", {arguments})", helper, *needs)
        else:
            raise NotEditableError(f"this quantizer has no way to say {key}")
    return config
