"""Writes a change into the modifiers of a recipe, whether they are objects or YAML."""

from __future__ import annotations

import ast
from collections import Counter
from pathlib import Path

from qdqlint.fixes.builder import NotEditableError, or_paste
from qdqlint.fixes.callers.others import OtherScripts
from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.data.differences import Table
from qdqlint.fixes.dialects.data.python_data import PythonData, python_literal
from qdqlint.fixes.dialects.data.yaml_data import YamlData
from qdqlint.fixes.dialects.llmcompressor.groups import Groups, GroupTable, Scheme
from qdqlint.fixes.patterns import module_names
from qdqlint.fixes.syntax import is_call_of
from qdqlint.report import Conversion, Layer, Location
from qdqlint.report.layer import FLOAT
from qdqlint.report.recipe import RecipeStep
from qdqlint.report.repairs import GPTQ
from qdqlint.report.yaml_text import is_yaml
from qdqlint.source.edits import EditableFile
from qdqlint.source.ranges import callee

_PLAIN, _GPTQ = "QuantizationModifier", "GPTQModifier"
_HOME = "llmcompressor.modifiers.quantization"
_CLASSES = ("QuantizationScheme", "QuantizationArgs")
_FROM_PRESET = Code.imported("compressed_tensors.quantization", "preset_name_to_scheme")
_FORMS = ("scheme", "config_groups")


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return True


def write(change: ConfigChange) -> None:
    steps = {step.location: step for step in change.config.steps}
    if not steps:
        raise NotEditableError("its recipe has no modifier that qdqlint saw")
    by_step = {each.config.used: each for each in change.by_call()}
    for location, step in steps.items():
        own = by_step.get(location, change)
        layers = [layer for layer in own.conversion.layers if _deciding_step(own, layer) == location]
        groups = Groups(step, layers, module_names(own.conversion))
        old = groups.arguments()
        _assign(own, groups, layers)
        rounds_a_linear = any(x.weight_qparams and x.op == "linear" for x in layers)
        kind = _GPTQ if GPTQ in change.repairs and step.kind == _PLAIN and rounds_a_linear else step.kind
        if (new := groups.arguments()) != old or kind != step.kind:
            _write_step(change, step, kind, old, new)


def _deciding_step(change: ConfigChange, layer: Layer) -> Location | None:
    """The last one, for a layer that none selects."""
    override, steps = change.override_of(layer), [step.location for step in change.config.steps]
    return override.used if override and override.used in steps else steps[-1]


def _assign(change: ConfigChange, groups: Groups, layers: list[Layer]) -> None:
    wanted = _with_default(change, groups, layers, change.everywhere[-1]) if change.everywhere else {}
    own = {layer.fqn for layer in layers}
    for layer, keys in change.swaps:
        if layer.fqn in own:
            wanted[layer.module] = _scheme(layer, FLOAT if FLOAT in keys else keys[-1])
    groups.assign(wanted)


def _with_default(
    change: ConfigChange, groups: Groups, layers: list[Layer], key: str
) -> dict[str, Scheme | None]:
    """Gives the default's group its new scheme, and returns the scheme that each quantized layer is to have.

    A layer keeps its own if it was selected by name, or if its shape does not suit the new one.
    """
    wanted: dict[str, Scheme | None] = {}
    default, spellings = None, Counter[str]()
    followers = {layer.fqn for layer in change.followers}
    for layer in (each for each in layers if each.quantized):
        group, candidate = groups.group_of(layer), layer.candidate(key)
        if group and layer.fqn in followers and candidate and candidate.spelling:
            default, wanted[layer.module] = group, Scheme.of(candidate.spelling)
            spellings[candidate.spelling] += 1
        elif group:
            wanted[layer.module] = group.scheme
    if default:
        default.scheme = Scheme.of(spellings.most_common(1)[0][0])
    return wanted


def _scheme(layer: Layer, key: str) -> Scheme | None:
    if key == FLOAT:
        return None
    if not ((candidate := layer.candidate(key)) and candidate.spelling):
        raise NotEditableError(f"llm-compressor has no {key} scheme for {layer.fqn}")
    return Scheme.of(candidate.spelling)


def _write_step(change: ConfigChange, step: RecipeStep, kind: str, old: Table, new: Table) -> None:
    arguments = ", ".join(f"{name}={python_literal(value)}" for name, value in new.items())
    if any(old.get(each) != new.get(each) for each in _FORMS):
        old = dict.fromkeys(_FORMS) | dict(old)  # They exclude each other, and a fix may have left either.
    with or_paste(lambda: Code(f"{kind}({arguments})")):
        if not (location := change.builder.moved(step.location)):
            raise NotEditableError(f"the line of {step.kind} is gone")
        if not _write_yaml(change, location, step, kind, old, new):
            _write_call(change, step, kind, old, new)


def _write_yaml(
    change: ConfigChange, location: Location, step: RecipeStep, kind: str, old: Table, new: Table
) -> bool:
    """False if the modifier is not written in YAML that can be read."""
    data = None if location.call_end else YamlData.at(change.builder, location)
    found = data and (data.scalars_on(location.line, step.kind) or data.scalars_on(location.line, kind))
    if not (data and found):
        return False
    name = Path(location.path).name
    if is_yaml(name) and (other := OtherScripts(change.report).reader_of(location.path, "oneshot")):
        raise NotEditableError(f"{other} uses {name} too")
    siblings = {key.value: value for key, value in data.parent_of(found[0]).entries}
    if found[0].value != kind:
        if kind in siblings:
            raise NotEditableError(f"its group of modifiers has a {kind} already")
        data.respell(found[0], kind)
    if old != new:
        data.update(siblings[found[0].value], old, new)
    return True


def _write_call(change: ConfigChange, step: RecipeStep, kind: str, old: Table, new: Table) -> None:
    found = change.builder.call(step.location, [step.kind, "AWQModifier"])
    # The older `AWQModifier` is a function, which passes these arguments on to a modifier.
    makers = (step.kind, kind, *["AWQModifier"] * (kind == step.kind))
    if not (found and any(is_call_of(found[0].source, found[1], each) for each in makers)):
        raise NotEditableError(f"its {step.kind} is not written out in your code")
    file, call = found
    if change.is_exported(file, call):
        raise NotEditableError("other scripts import this recipe")
    if kind != step.kind and callee(call) != kind:
        _change_class(change, file, call, kind)
    if groups := new.get("config_groups"):
        known = old.get("config_groups") or {}
        short = {name: _by_preset(change, file, call, groups[name]) for name in groups if name not in known}
        new = {**new, "config_groups": groups | short}
    PythonData(change, file, _CLASSES).update(call, old, new)


def _by_preset(change: ConfigChange, file: EditableFile, call: ast.Call, group: GroupTable) -> object:
    if not group.preset:
        return group
    arguments = ", ".join(python_literal(each, file.quote) for each in (group.preset, group["targets"]))
    return Code(change.builder.use(file, _FROM_PRESET.inside("", f"({arguments})"), call))


def _change_class(change: ConfigChange, file: EditableFile, call: ast.Call, kind: str) -> None:
    """An import that would be left unused takes the new name."""
    source, name = file.source, callee(call)
    uses = [node for node in source.nodes if isinstance(node, ast.Name) and node.id == name]
    imports = (x for x in source.nodes if isinstance(x, ast.ImportFrom) and x.module == _HOME)
    aliases = [alias for each in imports for alias in each.names if (alias.asname or alias.name) == name]
    if uses == [call.func] and len(aliases) == 1 and kind not in source.top_level_names:
        file.replace(source.span(aliases[0]), kind)
        file.replace(source.span(call.func), kind)
    else:
        change.builder.wrap(file, call.func, Code.imported(_HOME, kind))
