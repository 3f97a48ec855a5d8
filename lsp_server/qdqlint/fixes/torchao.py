"""Writes a plan as entries of an `FqnToConfig`, the user's own or one in the place of their config."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import count

from qdqlint.fixes.custom import custom_config
from qdqlint.fixes.lookup import layers_of
from qdqlint.fixes.place import argument, resolved, scope_of
from qdqlint.fixes.plan import Plan
from qdqlint.fixes.workspace import Code, NotEditableError, Workspace
from qdqlint.report import Conversion, Layer, Location, Override, Report
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.source.edits import Editor, Import, string_literal
from qdqlint.source.layout import inline, primary
from qdqlint.source.ranges import callee

_HOME = "torchao.quantization"
_BY_NAME = Import(_HOME, "FqnToConfig")
_WIDEST = 100


def spell(plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> None:
    run = report.conversions[plan.run]
    changes: dict[Location | None, _Change] = {}

    def change_for(layer: Layer) -> tuple[_Change, Override]:
        if layer.override is None:
            raise NotEditableError(f"no call of quantize_ selects {layer.fqn}")
        rule = run.overrides[layer.override]
        return changes.setdefault(rule.used, _Change(run, rule)), rule

    for key in plan.everywhere[-1:]:
        # One key can mean several configs, where layers differ in shape. The commonest becomes the default.
        following = defaultdict(list)
        for layer in run.layers:
            if layer.candidate(key) and (found := change_for(layer))[1].scope == "global":
                following[found[0], _config(layer, key, found[1], candidates)].append(layer)
        for (change, config), _ in sorted(following.items(), key=lambda item: len(item[1])):
            change.default = config
        for layer in run.layers:
            if layer.quantized and not layer.candidate(key):
                change, rule = change_for(layer)
                if change.default and rule.scope == "global":
                    change.kept.append(_name(layer, rule))
    layers = layers_of(run)
    for name, keys in plan.layers.items():
        change, rule = change_for(layers[name])
        key = FLOAT if FLOAT in keys else keys[-1]
        change.entries[_name(layers[name], rule)] = _config(layers[name], key, rule, candidates)
    for change in changes.values():
        change.write(workspace)


def _name(layer: Layer, rule: Override) -> str:
    name = layer.module.removeprefix(rule.prefix).removeprefix(".")
    # Under a module's name, transformers would quantize the bias too.
    name = f"{name}.weight" if rule.dialect == "transformers" else name
    # `FqnToConfig` would take these for a pattern, and for the default.
    return f"re:{re.escape(name)}" if name.startswith("re:") or name == "_default" else name


def _config(layer: Layer, key: str, rule: Override, candidates: str | None) -> Code:
    candidate = layer.candidate(key)
    if key == FLOAT:
        code = Code("None")
    elif key.startswith(CUSTOM):
        code = custom_config(key, candidates, rule.used.path if rule.used else "")
    elif candidate and candidate.spelling:
        names = sorted(
            {node.id for node in ast.walk(ast.parse(candidate.spelling)) if isinstance(node, ast.Name)}
        )
        needs = (Import("torch") if name == "torch" else Import(_HOME, name) for name in names)
        code = Code(candidate.spelling, tuple(needs))
    else:
        raise NotEditableError(f"torchao has no {key} config for {layer.fqn}")
    if rule.dialect == "qat":  # Even a layer that stays in float has to lose its fake quantization.
        return code.inside("QATConfig(", ', step="convert")', Import(f"{_HOME}.qat", "QATConfig"))
    return code


class _Change:
    """What changes in one call of `quantize_` or `TorchAoConfig`."""

    def __init__(self, run: Conversion, rule: Override) -> None:
        self._run = run
        self._rule = rule
        self._is_loading = rule.dialect == "transformers"
        self.entries: dict[str, Code] = {}
        self.default: Code | None = None
        self.kept: list[str] = []
        """Layers that the new default does not suit, and that keep the old one."""

    def _refusal(self, reason: str) -> NotEditableError:
        entries = {**self.entries, **({"_default": self.default} if self.default else {})}
        items = ", ".join(f"{string_literal(name)}: {code.text}" for name, code in entries.items())
        needs = (need for code in entries.values() for need in code.needs)
        return NotEditableError(reason, Code(f"FqnToConfig({{{items}}})", (_BY_NAME, *needs)).snippet)

    def write(self, workspace: Workspace) -> None:
        if not (self.entries or self.default):
            return
        if self._rule.dialect == "rescaling":
            raise self._refusal("AWQ and SmoothQuant fix a layer's config in their prepare step")
        function = "TorchAoConfig" if self._is_loading else "quantize_"
        found = workspace.call(self._rule.used, (function,))
        if not found or not _calls(*found, function):
            raise self._refusal(f"a library calls {function}, so there is no line of yours to edit")
        editor, call = found
        given = argument(call, 0, "quant_type") if self._is_loading else argument(call, 1, "config")
        if not given or any(each.arg is None for each in call.keywords):
            raise self._refusal(f"the arguments of {function} are unpacked")
        entries = {name: workspace.use(editor, code, given) for name, code in self.entries.items()}
        default = workspace.use(editor, self.default, given) if self.default else None
        if self._is_by_name():
            self._extend(workspace, editor, given, entries, default)
            return
        old = inline(editor.source, given)
        entries = {**dict.fromkeys(self.kept, old), **entries}
        if entries:
            workspace.use(editor, Code("", (_BY_NAME,)), given)
            self._replace(editor, call, given, entries, default or old)
        elif default:
            editor.replace(editor.source.span(given), default)

    def _is_by_name(self) -> bool:
        return self._rule.pattern != "" and self._rule.scope != "filter"

    def _replace(
        self, editor: Editor, call: ast.Call, given: ast.expr, entries: Mapping[str, str], default: str
    ) -> None:
        items = _items(editor, entries)
        chooser = None if self._is_loading else argument(call, 2, "filter_fn")
        if self._rule.scope == "filter":
            items.insert(0, self._filtered(editor, call, chooser, default))
        else:
            items += _items(editor, {self._weights_pattern() if self._is_loading else "_default": default})
        editor.rewrite(given, f"FqnToConfig({_braced(items, given.col_offset)})")
        if chooser:
            editor.replace(editor.source.span(chooser), "None")
        elif not self._is_loading:
            editor.add_argument(call, "filter_fn=None")

    def _filtered(self, editor: Editor, call: ast.Call, chooser: ast.expr | None, config: str) -> str:
        """`FqnToConfig` admits no `filter_fn`, so the filter goes on to choose its names."""
        model = argument(call, 0, "model")
        if (
            not chooser
            or not model
            or any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(model))
        ):
            raise self._refusal("the model that `filter_fn` applies to has no name here")
        taken = {each.id for each in ast.walk(call) if isinstance(each, ast.Name)}
        name, module = (
            next(each for n in count() if (each := word + "_" * n) not in taken)
            for word in ("name", "module")
        )
        test = primary(editor.source, chooser)
        modules = f"{primary(editor.source, model)}.named_modules()"
        return f"**{{{name}: {config} for {name}, {module} in {modules} if {test}({module}, {name})}}"

    def _weights_pattern(self) -> str:
        """The weights that the config has now. Under `_default`, transformers would quantize biases too."""
        covered = set(self._rule.covered)
        endings = {name.rpartition(".")[2] for name in covered}
        if all(name in covered for name in self._run.modules if name.rpartition(".")[2] in endings):
            return rf"re:(.*\.)?({'|'.join(map(re.escape, sorted(endings)))})\.weight"
        return rf"re:({'|'.join(map(re.escape, sorted(covered)))})\.weight"

    def _extend(
        self,
        workspace: Workspace,
        editor: Editor,
        given: ast.expr,
        entries: dict[str, str],
        default: str | None,
    ) -> None:
        source, table = editor.source, self._table(editor, given)
        if table is None and default:
            raise self._refusal("the `_default` entry is not written out in your code")
        if table is None:
            workspace.use(editor, Code("", (_BY_NAME,)), given)
            items = [f"**{primary(source, given)}.fqn_to_config", *_items(editor, entries)]
            editor.rewrite(given, f"FqnToConfig({_braced(items, given.col_offset)})")
            return
        workspace.use(editor, Code(""), table)
        pairs = zip(table.keys, table.values, strict=True)
        written = {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}
        if default:
            if "_default" not in written:
                raise self._refusal("the `_default` entry is not written out in your code")
            entries = {
                **dict.fromkeys(self.kept, inline(editor.source, written["_default"])),
                **entries,
                "_default": default,
            }
        fresh = {}
        for name, config in entries.items():
            spellings = (f"{name}.weight", name)
            if value := next(filter(None, map(written.get, spellings)), None):
                editor.replace(source.span(value), config)
            else:
                fresh[name] = config
        if not fresh:
            return
        if all(table.keys):
            assert table.keys[0]
            editor.add_items(table.keys[0], _items(editor, fresh))
        else:  # What is unpacked may hold the same name, and the last one counts.
            editor.add_last(table, _items(editor, fresh))

    def _table(self, editor: Editor, given: ast.expr) -> ast.Dict | None:
        """The dict that the config is made of, if the file writes it out."""
        made = resolved(editor.source, given)
        if not isinstance(made, ast.Call) or not callee(made).endswith("FqnToConfig"):
            return None
        table = argument(made, 0, "fqn_to_config", "module_fqn_to_config")
        table = table and resolved(editor.source, table)
        if isinstance(table, ast.Call) and callee(table) == "OrderedDict":
            table = argument(table, 0)
        if not isinstance(table, ast.Dict) or not table.values:
            return None
        scope = scope_of(editor.source, table)
        return table if isinstance(scope, ast.Module) or scope in editor.source.ancestors(given) else None


def _calls(editor: Editor, call: ast.Call, function: str) -> bool:
    imports = (node for node in editor.source.nodes if isinstance(node, ast.ImportFrom))
    aliases = {alias.asname for node in imports for alias in node.names if alias.name == function}
    return callee(call) in {function, *aliases}


def _items(editor: Editor, entries: Mapping[str, str]) -> list[str]:
    return [f"{string_literal(name, editor.quote)}: {config}" for name, config in entries.items()]


def _braced(items: list[str], column: int) -> str:
    line = ", ".join(items)
    if column + len(line) < _WIDEST - len("FqnToConfig({})"):
        return f"{{{line}}}"
    return "{\n" + "".join(f"    {item},\n" for item in items) + "}"
