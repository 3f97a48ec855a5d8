"""Writes a fix as overrides of the user's own quantizer where those work, else as members of a composite.

The obvious override by name is often wrong. `XNNPACKQuantizer`'s sees neither a convolution's weights nor a
ReLU outside the module, so it leaves the first in float and splits the fusion with the second; it cannot say
"float"; and `X86InductorQuantizer` drops a dynamic override among static ones.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from qdqlint.fixes.builder import NotEditableError, or_paste
from qdqlint.fixes.code import NONE, ORIGINAL, Code
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.insertion_point import InsertionPoint, locate, receiver
from qdqlint.fixes.dialects.pt2e import arm, composite, configs
from qdqlint.fixes.name_lists import MOST_SPELLED_OUT, NAME
from qdqlint.fixes.syntax import argument, resolved
from qdqlint.report import Conversion, Layer, Override
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import FLOAT
from qdqlint.source.edits import EditableFile
from qdqlint.source.layout import block_of, inline, stands_alone
from qdqlint.source.ranges import callee
from qdqlint.source.text import Span

_NAME_SETTERS = {"xnnpack": "set_module_name", "x86": "set_module_name_qconfig"}
_SETTERS = (
    *("set_global", *_NAME_SETTERS.values(), "set_module_type", "set_module_type_qconfig"),
    *("set_operator_type", "set_function_type_qconfig"),
    *("set_node_finder", "set_node_name", "set_node_target"),
)


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return False


def write(change: ConfigChange) -> None:
    writer = _Writer(change)
    if change.everywhere:
        writer.change_global()
    if change.swaps:
        writer.change_layers()


def _set_arguments(
    file: EditableFile, call: ast.Call, factory: configs.Factory, texts: dict[str, str]
) -> None:
    missing = []
    for name, text in texts.items():
        if not (value := argument(call, factory.parameters.index(name), name)):
            missing += [f"{name}={text}"] * ((name, text) not in configs.DEFAULT_ARGUMENTS)
        elif inline(file.source, value) != text:
            file.replace(file.source.span(value), text)
    if missing:
        file.add_last(call, *missing)


class _Writer:
    """Writes one fix. The global override is the one that the most layers follow."""

    def __init__(self, change: ConfigChange) -> None:
        self._change = change
        self._is_arm = change.config.dialect in arm.QUANTIZERS
        overrides = change.conversion.overrides
        self._defaults = [each for each in change.defaults if each.scope != "filter"]
        general = self._defaults or [each for each in overrides if each.scope == "global"]
        self._global = max(reversed(general), key=lambda each: len(each.taken), default=None)

    def _follows_default(self, override: Override | None) -> bool:
        """The members of a composite do too, such as those that an earlier fix wrote."""
        return any(override is each for each in (self._global, *self._defaults))

    def change_global(self) -> None:
        change, edited = self._change, set[ast.expr]()
        if not self._config_argument(self._global):
            raise NotEditableError("the global config is not set in your own code")
        swapped = {layer.fqn for layer, _ in change.swaps}
        for override in filter(self._follows_default, change.conversion.overrides):
            is_needed = override is self._global or not swapped.issuperset(override.taken)
            if is_needed and (found := self._config_argument(override)) and found[1] not in edited:
                edited.add(found[1])
                self._change_config(*found, override, edited)

    def _change_config(
        self, file: EditableFile, given: ast.expr, override: Override, edited: set[ast.expr]
    ) -> None:
        change, dialect = self._change, override.dialect
        layers = [change.layers[name] for name in override.taken]
        if own := arm.own_config(change, change.everywhere, layers, dialect):
            change.builder.wrap(file, given, own)
            return
        core, earlier = configs.peeled(given)
        made, keys = resolved(file.source, core), earlier + change.everywhere
        factory = None if change.is_exported(file, made) else configs.factory_of(file.source, made, dialect)
        if factory and isinstance(made, ast.Call) and (made is given or made not in edited):
            edited.add(made)
            _set_arguments(file, made, factory, configs.switches(keys, factory, dialect))
        code = configs.changed(change, ORIGINAL, keys, dialect, factory)
        if not earlier or ORIGINAL.text not in code.text:
            change.builder.wrap(file, given, code)
            return
        before, _, after = change.builder.use(file, code, given).partition(ORIGINAL.text)
        outer, inner = file.source.span(given), file.source.span(core)
        file.replace(Span(outer.start, inner.start), before)
        file.replace(Span(inner.end, outer.end), after)

    def change_layers(self) -> None:
        change = self._change
        with or_paste(self._snippet):
            point = locate(change, "quantizer")
            if not self._is_arm and any(each.dialect == "arm" for each in change.conversion.overrides):
                raise NotEditableError("the Arm quantizer is a member of another one")
        needs_members = not self._is_arm and (point.is_shared or bool(composite.existing_members(point)))
        if not point.is_shared:
            point.remove_from_loops({layer.selector for layer, _ in change.swaps})
        if len(change.swaps) > MOST_SPELLED_OUT and not needs_members:
            point = point.with_a_variable("quantizer")
        if self._is_arm:
            arm.write_overrides(dict(self._arm_overrides(point)), point)
        else:
            self._write_overrides_and_members(point, needs_members)
        point.finish()

    def _arm_overrides(self, point: InsertionPoint) -> Iterator[tuple[str, Code]]:
        for layer, keys in self._change.swaps:
            config = self._config(layer, keys, point)
            yield layer.selector, arm.override_for(layer, config, self._change.config)

    def _write_overrides_and_members(self, point: InsertionPoint, needs_members: bool) -> None:
        members: dict[tuple[str, Code | None], list[Layer]] = defaultdict(list)
        known: dict[tuple[int | None, Keys], Code | None] = {}
        by_name = {}
        for layer, keys in self._change.swaps:
            # Only Arm's configs depend on more of a layer than its override.
            if (layer.override, keys) not in known:
                known[layer.override, keys] = self._config(layer, keys, point)
            config = known[layer.override, keys]
            if needs_members or not self._works_by_name(layer, keys):
                members[self._dialect(layer), config].append(layer)
                self._remove_by_name(layer, point)
            elif not self._rewrite_by_name(layer, config or NONE, point):
                method = _NAME_SETTERS[self._dialect(layer)]
                by_name[layer.fqn] = (config or NONE).inside(f"{method}({NAME}, ", ")")
        point.add_calls(by_name)
        if members:
            names = {layer.selector for layers in members.values() for layer in layers}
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
        comes_first = callee(found[1]) in ("set_global", "set_node_finder")
        given = argument(found[1], 0 if comes_first else 1, "quantization_config")
        return (found[0], given) if given else None

    def _config(self, layer: Layer, own_keys: Keys, point: InsertionPoint) -> Code | None:
        """The layer's new config, as code that holds at `point`. None for float."""
        if FLOAT in own_keys:
            return None
        change, override, dialect = self._change, self._override(layer), self._dialect(layer)
        keys = change.everywhere + own_keys if self._follows_default(override) else own_keys
        if own := arm.own_config(change, keys, [layer], dialect):
            return own
        if (found := self._config_argument(override)) and (copy := self._copy(*found, keys, dialect, point)):
            return copy
        is_global = override is self._global and (not override or override.scope == "global")
        if is_global and point.variable and (self._is_arm or change.config.dialect == dialect):
            return configs.changed(change, Code(f"{point.variable}.global_config"), own_keys, dialect)
        reason = f"the config that {layer.fqn} has now is not at hand in your code"
        raise NotEditableError(reason, self._snippet().snippet)

    def _copy(
        self, file: EditableFile, given: ast.expr, keys: Keys, dialect: str, point: InsertionPoint
    ) -> Code | None:
        """The config `given` with `keys` applied. None if its code would mean something else at `point`."""
        given, earlier = configs.peeled(given)
        source, made, keys = file.source, resolved(file.source, given), earlier + keys
        if isinstance(made, ast.Call) and (factory := configs.factory_of(source, made, dialect)):
            values = dict(zip(factory.parameters, made.args, strict=False))
            values.update((keyword.arg, keyword.value) for keyword in made.keywords if keyword.arg)
            if all(point.can_copy(file, value) for value in values.values()):
                texts = {name: inline(source, value) for name, value in values.items()}
                texts |= configs.switches(keys, factory, dialect)
                texts = dict(each for each in texts.items() if each not in configs.DEFAULT_ARGUMENTS)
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
        is_unfused = not layer.fused or "dynamic" in keys
        return dialect == "xnnpack" and layer.op == "linear" and is_unfused and FLOAT not in keys

    def _rewrite_by_name(self, layer: Layer, config: Code, point: InsertionPoint) -> bool:
        """False if the layer has no override of its own yet."""
        method = _NAME_SETTERS[self._dialect(layer)]
        given = [argument(call, 1, "quantization_config") for call in point.calls_of(method, layer.fqn)]
        for old in filter(None, given):
            point.file.rewrite(old, point.use(config))
        return any(given)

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
            return arm.pasted(layer, arm.override_for(layer, config, change.config))
        members = composite.member_for(dialect, config, [layer], '"')
        return composite.composite_of([*members, Code("quantizer")])
