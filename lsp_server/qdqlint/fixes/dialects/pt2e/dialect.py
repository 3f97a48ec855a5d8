"""Writes a fix as overrides of the user's own quantizer where those work, else as members of a composite.

The obvious override by name is often wrong. `XNNPACKQuantizer`'s sees neither a convolution's weights nor a
ReLU outside the module, so it leaves the first in float and splits the fusion with the second; it cannot say
"float"; and `X86InductorQuantizer` drops a dynamic override among static ones.
"""

from __future__ import annotations

import ast
from collections import defaultdict

from qdqlint.fixes.builder import NotEditableError, or_paste
from qdqlint.fixes.code import NONE, ORIGINAL, Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.insertion_point import InsertionPoint, locate, receiver
from qdqlint.fixes.dialects.pt2e import arm, composite, configs
from qdqlint.fixes.syntax import argument, resolved
from qdqlint.report import Conversion, Layer, Override
from qdqlint.report.layer import FLOAT
from qdqlint.rules.fix_types import Keys
from qdqlint.source.edits import EditableFile, string_literal
from qdqlint.source.layout import block_of, inline, stands_alone
from qdqlint.source.ranges import callee

_NAME_SETTERS = {"xnnpack": "set_module_name", "x86": "set_module_name_qconfig"}
_SETTERS = (
    *("set_global", *_NAME_SETTERS.values(), "set_module_type", "set_module_type_qconfig"),
    *("set_operator_type", "set_node_finder", "set_node_name", "set_node_target"),
)


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return False


def write(change: ConfigChange) -> None:
    writer = _Writer(change)
    if change.everywhere:
        writer.change_global()
    if change.swaps:
        writer.change_layers()


class _Writer:
    """Writes one fix. The global override is the one that the most layers follow."""

    def __init__(self, change: ConfigChange) -> None:
        self._change = change
        self._is_arm = change.config.dialect in arm.QUANTIZERS
        overrides = [each for each in change.conversion.overrides if each.scope == "global"]
        self._global = max(reversed(overrides), key=lambda each: len(each.taken), default=None)

    def change_global(self) -> None:
        change, found = self._change, self._config_argument(self._global)
        if not found or not self._global:
            raise NotEditableError("the global config is not set in your own code")
        (file, given), keys, dialect = found, change.everywhere, self._global.dialect
        if own := arm.own_config(change, keys, [change.layers[name] for name in self._global.taken], dialect):
            change.builder.wrap(file, given, own)
            return
        made = resolved(file.source, given)
        factory = configs.factory_of(made, dialect)
        if factory and isinstance(made, ast.Call):
            missing = []
            for name, text in configs.switches(keys, factory, dialect).items():
                if value := argument(made, factory.parameters.index(name), name):
                    file.replace(file.source.span(value), text)
                else:
                    missing.append(f"{name}={text}")
            if missing:
                file.add_last(made, ", ".join(missing))
        change.builder.wrap(file, given, configs.changed(change, ORIGINAL, keys, dialect, factory))

    def change_layers(self) -> None:
        change = self._change
        with or_paste(self._snippet):
            point = locate(change, "quantizer")
            if not self._is_arm and any(each.dialect == "arm" for each in change.conversion.overrides):
                raise NotEditableError("the Arm quantizer is a member of another one")
        if not self._is_arm:
            self._write_overrides_and_members(point)
            return
        overrides = {}
        for layer, keys in change.swaps:
            config, selector = self._config(layer, keys, point), composite.selector_of(layer)
            overrides[selector] = arm.override_for(layer, config, change.config, point.file.quote)
        for selector, override in overrides.items():
            arm.write_override(selector, override, point)

    def _write_overrides_and_members(self, point: InsertionPoint) -> None:
        needs_members = point.is_shared or bool(composite.existing_members(point))
        members: dict[tuple[str, Code | None], list[Layer]] = defaultdict(list)
        known: dict[tuple[int | None, Keys], Code | None] = {}
        for layer, keys in self._change.swaps:
            # Only Arm's configs depend on more of a layer than its override.
            if (layer.override, keys) not in known:
                known[layer.override, keys] = self._config(layer, keys, point)
            config = known[layer.override, keys]
            if needs_members or not self._works_by_name(layer, keys):
                members[self._dialect(layer), config].append(layer)
                self._remove_by_name(layer, point)
            else:
                self._write_by_name(layer, config or NONE, point)
        if members:
            names = {composite.selector_of(layer) for layers in members.values() for layer in layers}
            codes = (composite.member_for(*key, layers, point.file.quote) for key, layers in members.items())
            composite.add_members(point, [code for each in codes for code in each], names)

    def _override(self, layer: Layer) -> Override | None:
        return self._change.override_of(layer) or self._global

    def _dialect(self, layer: Layer) -> str:
        return (self._override(layer) or self._change.config).dialect

    def _config_argument(self, override: Override | None) -> tuple[EditableFile, ast.expr] | None:
        found = override and self._change.builder.call(override.location, _SETTERS)
        if not found or not override or getattr(found[1].func, "attr", None) not in _SETTERS:
            return None
        comes_first = override.scope == "global" or callee(found[1]) == "set_node_finder"
        given = argument(found[1], 0 if comes_first else 1, "quantization_config")
        return (found[0], given) if given else None

    def _config(self, layer: Layer, own_keys: Keys, point: InsertionPoint) -> Code | None:
        """The layer's new config, as code that holds at `point`. None for float."""
        if FLOAT in own_keys:
            return None
        change, override, dialect = self._change, self._override(layer), self._dialect(layer)
        keys = change.everywhere + own_keys if override is self._global else own_keys
        if own := arm.own_config(change, keys, [layer], dialect):
            return own
        if (found := self._config_argument(override)) and (copy := self._copy(*found, keys, dialect, point)):
            return copy
        if override is self._global and point.variable and (self._is_arm or change.config.dialect == dialect):
            return configs.changed(change, Code(f"{point.variable}.global_config"), own_keys, dialect)
        reason = f"the config that {layer.fqn} has now is not at hand in your code"
        raise NotEditableError(reason, self._snippet().snippet)

    def _copy(
        self, file: EditableFile, given: ast.expr, keys: Keys, dialect: str, point: InsertionPoint
    ) -> Code | None:
        """The config `given` with `keys` applied. None if its code would mean something else at `point`."""
        source, made = file.source, resolved(file.source, given)
        if isinstance(made, ast.Call) and (factory := configs.factory_of(made, dialect)):
            values = dict(zip(factory.parameters, made.args, strict=False))
            values.update((keyword.arg, keyword.value) for keyword in made.keywords if keyword.arg)
            if all(point.can_copy(file, value) for value in values.values()):
                texts = {name: inline(source, value) for name, value in values.items()}
                texts |= configs.switches(keys, factory, dialect)
                function = Code(str(factory.name.name), (factory.name,))
                if point.can_copy(file, made.func):
                    function = Code(inline(source, made.func))
                call = function.inside("", f"({', '.join(f'{name}={text}' for name, text in texts.items())})")
                return configs.changed(self._change, call, keys, dialect, factory)
        if point.can_copy(file, given):
            return configs.changed(self._change, Code(inline(source, given)), keys, dialect)
        return None

    def _works_by_name(self, layer: Layer, keys: Keys) -> bool:
        dialect, override = self._dialect(layer), self._override(layer)
        if layer.fqn != layer.module or self._change.config.dialect != dialect:
            return False
        if override and override.scope == "name" and override.pattern != layer.fqn:
            return False
        if dialect == "x86":
            return "dynamic" not in keys
        is_unfused = not layer.fused or keys[-1] == "dynamic"
        return dialect == "xnnpack" and layer.op == "linear" and is_unfused and FLOAT not in keys

    def _write_by_name(self, layer: Layer, config: Code, point: InsertionPoint) -> None:
        method = _NAME_SETTERS[self._dialect(layer)]
        given = [argument(call, 1, "quantization_config") for call in point.calls_of(method, layer.fqn)]
        for old in filter(None, given):
            point.file.rewrite(old, point.use(config))
        if not any(given):
            point.add_call(config.inside(f"{method}({string_literal(layer.fqn, point.file.quote)}, ", ")"))

    def _remove_by_name(self, layer: Layer, point: InsertionPoint) -> None:
        source, method = point.file.source, _NAME_SETTERS.get(self._dialect(layer), "")
        for call in point.calls_of(method, layer.fqn) if not point.is_shared else ():
            statement = source.parent(call)
            assert isinstance(call.func, ast.Attribute)
            if not isinstance(statement, ast.Expr) or call.func.value is not receiver(call):
                point.file.replace_method_call(call, "")
            elif stands_alone(source, statement) and len(block_of(source, statement)) > 1:
                point.file.remove(statement)

    def _snippet(self) -> Code:
        change, (layer, keys) = self._change, self._change.swaps[0]
        dialect, config = self._dialect(layer), None
        if FLOAT not in keys:
            config = arm.own_config(change, keys, [layer], dialect)
            config = config or configs.changed(change, Code("config"), keys, dialect)
        if dialect == "arm":
            return arm.override_for(layer, config, change.config, '"').inside("quantizer.")
        members = composite.member_for(dialect, config, [layer], '"')
        return composite.composite_of([*members, Code("quantizer")])
