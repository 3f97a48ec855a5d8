"""What each rule really did, and why a layer that nobody excluded is still in float."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from qdqlint.report import Layer, Override
from qdqlint.worker.flows.torchao.spilled import address
from qdqlint.worker.flows.torchao.steps import Rule, Step

_CONV1D = "it is a transformers Conv1D, and torchao quantizes only nn.Linear; convert it to one first"
_ATTENTION = "torchao skips the projections of nn.MultiheadAttention"
_SPARED = "transformers keeps it in float unless `modules_to_not_convert` is given"
_CONTAINER = "a rule selects only the module that it names, not the layers inside; add `\\..*` in a regex"


@dataclass(frozen=True)
class Applied:
    step: Step
    prefix: str
    """The name of the module that the step was applied to."""

    def relative(self, name: str) -> str | None:
        if not self.prefix or name == self.prefix:
            return name.removeprefix(self.prefix)
        return name.removeprefix(f"{self.prefix}.") if name.startswith(f"{self.prefix}.") else None


def matrices(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.named_parameters(recurse=False) if value.dim() > 1}


def judge_rules(
    steps: Sequence[Applied], layers: Sequence[Layer], modules: Mapping[str, nn.Module]
) -> tuple[list[Override], list[Layer]]:
    """`modules` are those of the float model."""
    rules = [(applied, rule) for applied in steps for rule in applied.step.rules]
    covered: dict[int, list[Layer]] = defaultdict(list)
    judged = []
    for layer in layers:
        winner = None
        for applied in steps:
            if (name := applied.relative(layer.module)) is None:
                continue
            claims = applied.step.claims(name, list(matrices(modules[layer.module])))
            indices = [rules.index((applied, rule)) for rule in claims]
            for index in indices:
                covered[index].append(layer)
            if indices and (name in applied.step.quantized or winner is None):
                winner = indices[0]
        judged.append(dataclasses.replace(layer, override=winner))

    def reason(layer: Layer) -> str | None:
        if layer.quantized:
            return None
        module = modules[layer.module]
        if layer.override is not None:
            applied, rule = rules[layer.override]
            is_spared = applied.relative(layer.module) in applied.step.spared
            return None if rule.excludes or is_spared else _skipped(module, rule)
        return _broken_tie(layer, judged, modules) or _unselected(layer, module, rules, judged)

    judged = [dataclasses.replace(layer, left_in_float=reason(layer)) for layer in judged]
    overrides = [
        _override(index, applied, rule, {layer.fqn for layer in covered[index]}, judged)
        for index, (applied, rule) in enumerate(rules)
    ]
    return overrides, judged


def _override(index: int, applied: Applied, rule: Rule, names: set[str], layers: Sequence[Layer]) -> Override:
    covered = [layer for layer in layers if layer.fqn in names]
    taken = [layer for layer in covered if layer.override == index and layer.quantized != rule.excludes]
    rivals = [layer.override for layer in covered if layer.override != index]
    failure = None
    if not covered:
        covered = [layer for layer in layers if layer.quantized and _is_inside(layer, applied, rule)]
        failure = _CONTAINER if covered else None
    elif any(applied.relative(layer.module) in applied.step.spared for layer in covered):
        failure = _SPARED
    # Two rules that both exclude a layer agree, so neither has lost.
    taken = taken or [layer for layer in covered if rule.excludes and not layer.quantized]
    return Override(
        rule.scope,
        rule.pattern,
        rule.location,
        applied.step.dialect,
        rule.excludes,
        tuple(layer.fqn for layer in covered),
        tuple(layer.fqn for layer in taken),
        beaten_by=rivals[0] if rivals and not taken else None,
        failure=None if taken else failure,
        used=applied.step.location,
        prefix=applied.prefix,
    )


def _is_inside(layer: Layer, applied: Applied, rule: Rule) -> bool:
    parts = (applied.relative(layer.module) or "").split(".")
    return any(rule.matches(".".join(parts[:depth])) for depth in range(1, len(parts)))


def _skipped(module: nn.Module, rule: Rule) -> str:
    shape = next(iter(matrices(module).values())).shape
    if rule.group_size and shape[-1] % rule.group_size:
        return f"the group size {rule.group_size} does not divide its {shape[-1]} input features"
    return f"its config skipped this {' × '.join(map(str, shape))} weight; kernels need certain shapes"


def _broken_tie(layer: Layer, layers: Sequence[Layer], modules: Mapping[str, nn.Module]) -> str | None:
    def addresses(each: Layer) -> set[int]:
        return {address(value) for value in matrices(modules[each.module]).values()}

    own = addresses(layer)
    other = next((each for each in layers if each.quantized and own & addresses(each)), None)
    if other is None or not layer.weight_bytes:  # Without bytes, it is a further name for a float weight.
        return None
    return (
        f"its weight was tied to that of {other.fqn}, which got a quantized copy, so the model now stores "
        "both; quantize both layers or neither"
    )


def _unselected(
    layer: Layer, module: nn.Module, rules: Sequence[tuple[Applied, Rule]], layers: Sequence[Layer]
) -> str | None:
    reaching = (rule for applied, rule in rules if applied.relative(layer.module) is not None)
    scopes = {rule.scope for rule in reaching if not rule.excludes}
    is_idle = "filter" in scopes and not any(each.quantized for each in layers)
    if "global" not in scopes and not is_idle:
        return None
    if type(module).__name__ == "Conv1D":
        return _CONV1D
    if isinstance(module, nn.MultiheadAttention | nn.modules.linear.NonDynamicallyQuantizableLinear):
        return _ATTENTION
    return "`filter_fn` selects no layer at all" if is_idle and isinstance(module, nn.Linear) else None
