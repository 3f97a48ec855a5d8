"""Writes a plan as rules of the user's `QConfigMapping`: by name for a module, by call order for an op."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from qdqlint.fixes.fx import qconfigs
from qdqlint.fixes.fx.qconfigs import QConfig
from qdqlint.fixes.lookup import layers_of
from qdqlint.fixes.place import Place, argument, is_valid_at, locate
from qdqlint.fixes.plan import Keys, Plan
from qdqlint.fixes.workspace import Code, NotEditableError, Workspace
from qdqlint.report import Layer, Override, Report
from qdqlint.source.edits import Import, string_literal
from qdqlint.source.layout import binds_tightly, inline

_BY_ORDER = "set_module_name_object_type_order"
_SETTERS = {
    "global": "set_global",
    "name": "set_module_name",
    "regex": "set_module_name_regex",
    "type": "set_object_type",
    "operator": _BY_ORDER,
}
_TABLES = {"name": "module_name_qconfigs", "regex": "module_name_regex_qconfigs"}
_TORCH_LAYER = re.compile(r"Linear|Conv(Transpose)?[123]d|LayerNorm|PReLU|Embedding")

_Selector = tuple[str, Code]
"""A method of the mapping, and its arguments before the qconfig."""


def spell(plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> None:
    _Speller(plan, report, workspace, candidates).write()


class _Speller:
    def __init__(self, plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> None:
        self._plan = plan
        self._runs = report.conversions
        self._run = report.conversions[plan.run]
        self._workspace = workspace
        self._candidates = candidates
        self._is_dict = self._run.config is not None and self._run.config.dialect == "fx-dict"
        self._global = next((rule for rule in reversed(self._run.overrides) if rule.scope == "global"), None)
        by_name = layers_of(self._run)
        self._swaps = [(by_name[name], keys) for name, keys in plan.layers.items() if name in by_name]

    def write(self) -> None:
        try:
            place = self._locate()
        except NotEditableError as error:
            raise NotEditableError(str(error), self._snippet()) from None
        added = []
        for (method, selector), qconfig in self._rules(place).items():
            text = self._workspace.use(place.editor, qconfig, place.start)
            if earlier := list(self._earlier_qconfigs(place, method, selector)):
                place.editor.rewrite(max(earlier, key=place.editor.source.span), text)
            else:
                added.append(_call(method, self._workspace.use(place.editor, selector, place.start), text))
        if place.statement:
            for call in added:
                place.editor.add_after(place.statement, f"{place.variable}{call}")
        elif added:
            before, _, after = self._workspace.use(
                place.editor, self._own(place, "\0"), place.start
            ).partition("\0")
            place.editor.surround(place.expression, before, after + "".join(added))

    def _locate(self) -> Place:
        if not self._is_dict:
            return locate(self._run, self._runs, self._workspace, "qconfig_mapping")
        assert self._run.config
        found = self._workspace.call(self._run.config.used, ("prepare_fx", "prepare_qat_fx"))
        given = found and argument(found[1], 1, "qconfig_mapping")
        if not found or not given:
            raise NotEditableError("the config is not handed over in your own code")
        return Place(found[0], given, given)

    def _own(self, place: Place, mapping: str) -> Code:
        """A `QConfigMapping` that may be changed."""
        if self._is_dict:
            return Code(f"QConfigMapping.from_dict({mapping})", (Import(qconfigs.LIBRARY, "QConfigMapping"),))
        if place.is_shared and not _is_a_copy(place.expression):
            return Code(f"copy.deepcopy({mapping})", (Import("copy"),))
        return Code(mapping if binds_tightly(place.expression) else f"({mapping})")

    def _rules(self, place: Place | None) -> dict[_Selector, Code]:
        rules: dict[_Selector, Code] = {}
        if everywhere := self._plan.everywhere:
            rules["set_global", Code("")] = self._qconfig(self._global, everywhere, self._run.layers, place)
        for layer, keys in self._swaps:
            rule = self._global if layer.override is None else self._run.overrides[layer.override]
            inherited = everywhere if rule is self._global else ()
            others = () if all(map(layer.candidate, inherited + keys)) else self._run.layers
            qconfig = self._qconfig(rule, inherited + keys, [layer, *others], place)
            rules |= dict.fromkeys(_selectors(layer, place.editor.quote if place else '"'), qconfig)
        return rules

    def _qconfig(
        self, rule: Override | None, keys: Keys, layers: Sequence[Layer], place: Place | None
    ) -> Code:
        base = self._base(rule, place) if place and qconfigs.needs_a_base(keys) else QConfig(Code("qconfig"))
        is_qat = self._run.output.fake_against_float is not None
        return qconfigs.changed(
            base, keys, layers, is_qat, self._candidates, place.editor.path if place else ""
        )

    def _base(self, rule: Override | None, place: Place) -> QConfig:
        """The qconfig of `rule`, in words that hold where the new rules go."""
        found = rule and self._workspace.call(rule.location, [_SETTERS[rule.scope]])
        if rule and found and getattr(found[1].func, "attr", None) == _SETTERS[rule.scope]:
            editor, call = found
            given = _qconfig_argument(call)
            in_a_loop = any(isinstance(each, ast.For | ast.While) for each in editor.source.ancestors(call))
            if given and not in_a_loop and is_valid_at(place, editor, given):
                return QConfig.parse(editor.source, given)
        if place.variable or (not self._is_dict and isinstance(place.expression, ast.Name)):
            mapping = Code(place.variable or inline(place.editor.source, place.expression))
        else:
            mapping = self._own(place, inline(place.editor.source, place.expression))
        if rule and rule.scope == "global":
            return QConfig(mapping.inside("", ".global_qconfig"))
        if rule and rule.scope in _TABLES:
            key = string_literal(rule.pattern, place.editor.quote)
            return QConfig(mapping.inside("", f".{_TABLES[rule.scope]}[{key}]"))
        if rule and rule.scope == "type" and _TORCH_LAYER.fullmatch(rule.pattern):
            return QConfig(
                mapping.inside("", f".object_type_qconfigs[torch.nn.{rule.pattern}]", Import("torch"))
            )
        raise NotEditableError(
            "the qconfig that the layer has now is not at hand in your code", self._snippet()
        )

    def _earlier_qconfigs(self, place: Place, method: str, selector: Code) -> Iterator[ast.expr]:
        wanted = ast.unparse(ast.parse(f"f({selector.text})"))[2:-1]
        for call in place.rule_calls(method):
            given = _qconfig_argument(call)
            if given and ", ".join(ast.unparse(each) for each in call.args if each is not given) == wanted:
                blocks = (ast.If, ast.For, ast.While)
                inside = (each for each in place.editor.source.ancestors(call) if isinstance(each, blocks))
                if all(place.start in ast.walk(block) for block in inside):  # Or it may never run.
                    yield given

    def _snippet(self) -> str:
        rules = self._rules(None).items()
        lines = [
            f"qconfig_mapping{_call(method, selector.text, code.text)}" for (method, selector), code in rules
        ]
        needs = [need for (_, selector), code in rules for need in (*selector.needs, *code.needs)]
        return Code("\n".join(lines), tuple(needs)).snippet


def _selectors(layer: Layer, quote: str) -> Iterator[_Selector]:
    if not any(call.is_root for call in layer.call_orders):
        if not layer.module:
            raise NotEditableError(
                f"a QConfigMapping cannot select {layer.fqn} without other ops of its kind"
            )
        yield "set_module_name", Code(string_literal(layer.module, quote))
    for call in layer.call_orders:
        arguments = f"{string_literal(call.module, quote)}, {call.callee}, {call.index}"
        yield _BY_ORDER, Code(arguments, (Import(call.callee.partition(".")[0]),))


def _call(method: str, *arguments: str) -> str:
    return f".{method}({', '.join(filter(None, arguments))})"


def _qconfig_argument(call: ast.Call) -> ast.expr | None:
    position = {"set_global": 0, _BY_ORDER: 3}.get(getattr(call.func, "attr", ""), 1)
    return argument(call, position, "qconfig", "global_qconfig")


def _is_a_copy(expression: ast.expr) -> bool:
    return ast.unparse(expression).startswith(("copy.deepcopy(", "deepcopy("))
