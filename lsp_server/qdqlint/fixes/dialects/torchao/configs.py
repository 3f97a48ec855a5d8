"""The expression for a torchao config, as near to the user's own as the format allows."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.code import NONE, Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument
from qdqlint.report import Layer, Override, QParams
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import inline
from qdqlint.source.ranges import callee, unaliased_callee
from qdqlint.source.text import Source

HOME = "torchao.quantization"
_SYMMETRIC = "MappingType.SYMMETRIC"
_FORMAT_PARAMETERS = {
    "IntxWeightOnlyConfig": {
        "weight_dtype": "torch.int8",
        "granularity": "PerAxis(0)",
        "mapping_type": _SYMMETRIC,
    },
    "Int8DynamicActivationIntxWeightConfig": {
        "weight_dtype": "torch.int8",
        "weight_granularity": "PerGroup(32)",
        "weight_mapping_type": _SYMMETRIC,
    },
}
"""The first parameters with their defaults. They choose the width, the groups and the symmetry."""
_LIBRARY_NAMES = {"torch", "PerAxis", "PerGroup", "MappingType"}


@dataclass(frozen=True)
class Config:
    """One config. Two are equal if their code is."""

    code: Code
    key: str = field(compare=False)
    unchanged: tuple[bool, ...] = field(default=(False,) * 3, compare=False)
    """Whether the width, the groups and the symmetry are those that the layer has now."""
    is_present: bool = field(default=False, compare=False)
    """Whether the layer would stay as it is."""

    @property
    def variable(self) -> str:
        """A name for it."""
        name = re.sub(r"\W+", "_", self.key, flags=re.ASCII).strip("_")
        return name if re.match(r"int\d_", name) else f"{name}_config"


def config_for(change: ConfigChange, layer: Layer, key: str, override: Override) -> Config:
    candidate = layer.candidate(key)
    if key == FLOAT:
        code = NONE
    elif key.startswith(CUSTOM):
        code = change.custom_config(key)
    elif candidate and candidate.spelling:
        code = _spelled(candidate.spelling)
    else:
        raise NotEditableError(f"torchao has no {key} config for {layer.fqn}")
    if override.dialect == "qat":  # Even a layer that stays in float has to lose its fake quantization.
        code = code.inside("QATConfig(", ', step="convert")', Import(f"{HOME}.qat", "QATConfig"))
    if not (candidate and candidate.weight and layer.weight_qparams):
        return Config(code, key)
    pairs = zip(_format(candidate.weight), _format(layer.weight_qparams), strict=True)
    unchanged = tuple(new == old for new, old in pairs)
    is_format = any(each.key == key for each in layer.formats)
    return Config(code, key, unchanged, is_format and all(unchanged))


def _format(weight: QParams) -> tuple[object, ...]:
    return weight.dtype, weight.group_size, weight.symmetric is False


def _names_in(expression: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _spelled(spelling: str) -> Code:
    names = sorted(_names_in(ast.parse(spelling)))
    return Code(spelling, tuple(Import("torch") if name == "torch" else Import(HOME, name) for name in names))


def _format_arguments(source: Source, config: Config, made: ast.expr) -> dict[str, str] | None:
    """Those of `config`, if the user's call `made` can take them and keep its other arguments."""
    new = ast.parse(config.code.text, mode="eval").body
    if not (isinstance(made, ast.Call) and isinstance(new, ast.Call)) or unpacks(made):
        return None
    defaults = _FORMAT_PARAMETERS.get(kind := unaliased_callee(source, made))
    given = {str(each.arg): ast.unparse(each.value) for each in new.keywords}
    if not defaults or callee(new) != kind or new.args or not given.keys() <= defaults.keys():
        return None
    # Another algorithm for the scales may know only one mapping.
    is_bound = argument(made, None, "intx_choose_qparams_algorithm") and not config.unchanged[2]
    return None if is_bound else defaults | given


def change_in_place(builder: EditBuilder, file: EditableFile, made: ast.expr, config: Config) -> None:
    """Makes the user's expression mean `config`, by changing only some arguments where that will do."""
    if not (arguments := _format_arguments(file.source, config, made)):
        if inline(file.source, made) != config.code.text:
            builder.wrap(file, made, config.code)
        return
    assert isinstance(made, ast.Call)
    missing = []
    for position, (name, text) in enumerate(arguments.items()):
        if not (old := argument(made, position, name)):
            if text != _FORMAT_PARAMETERS[unaliased_callee(file.source, made)][name]:
                missing.append(f"{name}={builder.use(file, _spelled(text), made)}")
        elif not _says(old, text, config.unchanged[position]):
            builder.wrap(file, old, _spelled(text))
    if missing:
        file.add_last(made, *missing)


def loses_a_field(source: Source, made: ast.expr, new: Config | None) -> bool:
    """Whether `source` may read a field of the config `made` that `new`, or an `FqnToConfig`, could lack.

    A trial would not show it, since it ends before the rest of the script.
    """
    if not isinstance(made, ast.Call):
        return False
    kind = unaliased_callee(source, made)
    if new and new.code.text.startswith(f"{kind}("):
        return False
    fields = {"group_size", *_FORMAT_PARAMETERS.get(kind, ()), *(each.arg for each in made.keywords)}
    arguments = {ast.unparse(each) for each in ast.walk(made) if isinstance(each, ast.Attribute)}
    reads = (each for each in source.nodes if isinstance(each, ast.Attribute) and each.attr in fields)
    return any(ast.unparse(each) not in arguments for each in reads)


def _says(old: ast.expr, text: str, is_unchanged: bool) -> bool:
    """Only the run can tell what a variable of the user's held."""
    written = re.sub(r"\w+=", "", ast.unparse(old))
    return written.startswith(text) if _names_in(old) <= _LIBRARY_NAMES else is_unchanged


def beside(file: EditableFile, made: ast.expr, config: Config) -> Code:
    """The code of `config`, with the further options of the user's own, such as its packing."""
    if not (arguments := _format_arguments(file.source, config, made)):
        return config.code
    assert isinstance(made, ast.Call)
    known = file.source.top_level_names.keys()
    others = (each for each in made.keywords if each.arg not in arguments and _names_in(each) <= known)
    options = "".join(f", {each.arg}={inline(file.source, each.value)}" for each in others)
    return Code(f"{config.code.text[:-1]}{options})", config.code.needs)
