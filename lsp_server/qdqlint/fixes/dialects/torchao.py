"""Writes a fix as entries of an `FqnToConfig`: the user's own, or one in the place of their config."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from itertools import count

from qdqlint.fixes.builder import FoundCall, NotEditableError, or_paste
from qdqlint.fixes.code import NONE, Code
from qdqlint.fixes.dialects.arguments import is_in_reach, literal_of, set_entries, users_call, written_entries
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.syntax import argument, resolved
from qdqlint.report import Conversion, Layer, Location, Override
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.source.edits import EditableFile, Import, string_literal
from qdqlint.source.layout import inline, primary
from qdqlint.source.ranges import callee

_HOME = "torchao.quantization"
_BY_NAME = Import(_HOME, "FqnToConfig")
_WIDEST = 100
_Entries = dict[str, str]
"""The text of each name's config."""


def is_whole_config(key: str, conversion: Conversion) -> bool:
    return True


def write(change: ConfigChange) -> None:
    calls: dict[Location | None, _CallEdit] = {}

    def call_for(layer: Layer) -> tuple[_CallEdit, Override]:
        if not (override := change.override_of(layer)):
            raise NotEditableError(f"no call of quantize_ selects {layer.fqn}")
        return calls.setdefault(override.used, _CallEdit(change, override)), override

    for key in change.everywhere[-1:]:
        # One key can mean several configs, where layers differ in shape. The commonest becomes the default.
        following = defaultdict(list)
        for layer in change.conversion.layers:
            if layer.candidate(key) and (found := call_for(layer))[1].scope == "global":
                following[found[0], _config(change, layer, key, found[1])].append(layer)
        for call, config in sorted(following, key=lambda each: len(following[each])):
            call.default = config
        for layer in change.conversion.layers:
            if layer.quantized and not layer.candidate(key):
                call, override = call_for(layer)
                if call.default and override.scope == "global":
                    call.kept.append(_name(layer, override))
    for layer, keys in change.swaps:
        call, override = call_for(layer)
        key = FLOAT if FLOAT in keys else keys[-1]
        candidate = layer.candidate(key)
        for parameter in (candidate and candidate.parameters) or [None]:
            call.entries[_name(layer, override, parameter)] = _config(change, layer, key, override)
        call.setup = call.setup or (candidate.setup if candidate else None)
    for call in calls.values():
        if call.entries or call.default:
            call.write()


def _name(layer: Layer, override: Override, parameter: str | None = None) -> str:
    name = layer.module.removeprefix(override.prefix).removeprefix(".")
    # Under a module's name, transformers would quantize the bias too.
    if parameter or override.dialect == "transformers":
        name = f"{name}.{parameter or 'weight'}".removeprefix(".")
    # `FqnToConfig` would take these for a pattern, and for the default.
    return f"re:{re.escape(name)}" if name.startswith("re:") or name == "_default" else name


def _config(change: ConfigChange, layer: Layer, key: str, override: Override) -> Code:
    candidate = layer.candidate(key)
    if key == FLOAT:
        code = NONE
    elif key.startswith(CUSTOM):
        code = change.custom_config(key)
    elif candidate and candidate.spelling:
        names = {node.id for node in ast.walk(ast.parse(candidate.spelling)) if isinstance(node, ast.Name)}
        needs = (Import("torch") if name == "torch" else Import(_HOME, name) for name in sorted(names))
        code = Code(candidate.spelling, tuple(needs))
    else:
        raise NotEditableError(f"torchao has no {key} config for {layer.fqn}")
    if override.dialect == "qat":  # Even a layer that stays in float has to lose its fake quantization.
        return code.inside("QATConfig(", ', step="convert")', Import(f"{_HOME}.qat", "QATConfig"))
    return code


class _CallEdit:
    """What changes in one call of `quantize_` or `TorchAoConfig`."""

    def __init__(self, change: ConfigChange, override: Override) -> None:
        self._change = change
        self._override = override
        self._is_loading = override.dialect == "transformers"
        self.entries: dict[str, Code] = {}
        self.default: Code | None = None
        self.kept: list[str] = []
        """Layers that the new default does not suit, and that keep the old one."""
        self.setup: str | None = None
        """A call of one of the model's methods, which has to come first."""

    def _snippet(self) -> Code:
        entries = self.entries | ({"_default": self.default} if self.default else {})
        return literal_of(entries).inside("FqnToConfig(", ")", _BY_NAME)

    def write(self) -> None:
        builder, override = self._change.builder, self._override
        with or_paste(self._snippet):
            if override.dialect == "rescaling":
                raise NotEditableError("AWQ and SmoothQuant fix a layer's config in their prepare step")
            function = "TorchAoConfig" if self._is_loading else "quantize_"
            file, call = users_call(self._change, override.used, function)
            given = argument(call, 0, "quant_type") if self._is_loading else argument(call, 1, "config")
            if not given or any(each.arg is None for each in call.keywords):
                raise NotEditableError(f"the arguments of {function} are unpacked")
            if self.setup:
                self._write_setup(file, call)
            entries = {name: builder.use(file, code, given) for name, code in self.entries.items()}
            default = builder.use(file, self.default, given) if self.default else None
            if override.pattern and override.scope != "filter":
                self._extend(file, given, entries, default)
            elif entries or self.kept:
                old = inline(file.source, given)
                self._replace((file, call), given, dict.fromkeys(self.kept, old) | entries, default or old)
            elif default:
                file.replace(file.source.span(given), default)

    def _write_setup(self, file: EditableFile, call: ast.Call) -> None:
        model = None if self._is_loading else argument(call, 0, "model")
        statement = next(each for each in file.source.ancestors(call) if isinstance(each, ast.stmt))
        is_plain = isinstance(statement, ast.Expr) and statement.value is call
        if not (model and is_plain) or _has_effects(model):
            raise NotEditableError(f"the model also needs a call of `{self.setup}`, and has no name here")
        self._change.builder.insert(file, statement, Code(f"{primary(file.source, model)}.{self.setup}"))

    def _write_table(self, file: EditableFile, given: ast.expr, items: list[str]) -> None:
        entries = ", ".join(items)
        if given.col_offset + len(f"FqnToConfig({{{entries}}})") >= _WIDEST:
            entries = "\n" + "".join(f"    {item},\n" for item in items)
        code = Code(f"FqnToConfig({{{entries}}})", (_BY_NAME,))
        file.rewrite(given, self._change.builder.use(file, code, given))

    def _replace(self, found: FoundCall, given: ast.expr, entries: _Entries, default: str) -> None:
        file, call = found
        items = _items(file, entries)
        filter_fn = None if self._is_loading else argument(call, 2, "filter_fn")
        if self._override.scope == "filter":
            items.insert(0, self._filtered(file, call, filter_fn, default))
        else:
            items += _items(file, {self._weights_pattern() if self._is_loading else "_default": default})
        self._write_table(file, given, items)
        if filter_fn:
            file.replace(file.source.span(filter_fn), "None")
        elif not self._is_loading:
            file.add_last(call, "filter_fn=None")

    def _filtered(self, file: EditableFile, call: ast.Call, filter_fn: ast.expr | None, config: str) -> str:
        """`FqnToConfig` admits no `filter_fn`, so the filter goes on to choose its names."""
        model = argument(call, 0, "model")
        if not (filter_fn and model) or _has_effects(model):
            raise NotEditableError("the model that `filter_fn` applies to has no name here")
        taken = {each.id for each in ast.walk(call) if isinstance(each, ast.Name)}
        name = next(each for n in count() if (each := "name" + "_" * n) not in taken)
        module = next(each for n in count() if (each := "module" + "_" * n) not in taken)
        test = primary(file.source, filter_fn)
        modules = f"{primary(file.source, model)}.named_modules()"
        return f"**{{{name}: {config} for {name}, {module} in {modules} if {test}({module}, {name})}}"

    def _weights_pattern(self) -> str:
        """The weights that the config has now. Under `_default`, transformers would quantize biases too."""
        covered = set(self._override.covered)
        endings = {name.rpartition(".")[2] for name in covered}
        alike = {name for name in self._change.conversion.modules if name.rpartition(".")[2] in endings}
        if alike <= covered:
            return rf"re:(.*\.)?({'|'.join(map(re.escape, sorted(endings)))})\.weight"
        return rf"re:({'|'.join(map(re.escape, sorted(covered)))})\.weight"

    def _extend(self, file: EditableFile, given: ast.expr, entries: _Entries, default: str | None) -> None:
        """Adds to the user's own `FqnToConfig`."""
        table = _table(file, given)
        written = written_entries(table) if table else {}
        if default and "_default" not in written:
            raise NotEditableError("the `_default` entry is not written out in your code")
        if table is None:
            rest = f"**{primary(file.source, given)}.fqn_to_config"
            self._write_table(file, given, [rest, *_items(file, entries)])
            return
        self._change.builder.use(file, Code(""), table)  # Imports have to come before the table too.
        if default:
            kept = dict.fromkeys(self.kept, inline(file.source, written["_default"]))
            entries = kept | entries | {"_default": default}
        names = (f"{name}.weight" if f"{name}.weight" in written else name for name in entries)
        set_entries(file, table, dict(zip(names, entries.values(), strict=True)))


def _has_effects(expression: ast.expr) -> bool:
    return any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(expression))


def _table(file: EditableFile, given: ast.expr) -> ast.Dict | None:
    """The dict that the config is made of, if the file writes it out."""
    made = resolved(file.source, given)
    if not isinstance(made, ast.Call) or not callee(made).endswith("FqnToConfig"):
        return None
    table = argument(made, 0, "fqn_to_config", "module_fqn_to_config")
    table = table and resolved(file.source, table)
    if isinstance(table, ast.Call) and callee(table) == "OrderedDict":
        table = argument(table, 0)
    return table if isinstance(table, ast.Dict) and table.values and is_in_reach(file, table, given) else None


def _items(file: EditableFile, entries: _Entries) -> list[str]:
    return [f"{string_literal(name, file.quote)}: {config}" for name, config in entries.items()]
