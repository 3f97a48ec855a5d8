"""Writes a plan as rules of the user's own quantizer where those work, else as members of a composite one.

The obvious rule by name is often wrong. `XNNPACKQuantizer`'s sees neither a convolution's weights nor a ReLU
outside the module, so it leaves the first in float and splits the fusion with the second; it cannot say
"float"; and `X86InductorQuantizer` drops a dynamic rule among static ones.
"""

from __future__ import annotations

import ast
from collections import defaultdict

from qdqlint.fixes.lookup import layers_of
from qdqlint.fixes.place import Place, argument, is_valid_at, locate, receiver, resolved
from qdqlint.fixes.plan import Keys, Plan
from qdqlint.fixes.pt2e import arm, configs
from qdqlint.fixes.pt2e.composite import Composite, member_for, selector_of
from qdqlint.fixes.workspace import Code, NotEditableError, Workspace
from qdqlint.report import Layer, Override, Report
from qdqlint.report.layer import FLOAT
from qdqlint.source.edits import Editor, string_literal
from qdqlint.source.layout import block_of, inline
from qdqlint.source.ranges import callee

_NAME_RULES = {"xnnpack": "set_module_name", "x86": "set_module_name_qconfig"}
_RULES = (
    "set_global",
    *_NAME_RULES.values(),
    "set_module_type",
    "set_module_type_qconfig",
    "set_operator_type",
    "set_node_finder",
    "set_node_name",
    "set_node_target",
)


def spell(plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> None:
    speller = _Speller(plan, report, workspace, candidates)
    if plan.everywhere:
        speller.change_global()
    if plan.layers:
        speller.change_layers()


class _Speller:
    def __init__(self, plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> None:
        self._plan = plan
        self._runs = report.conversions
        self._run = report.conversions[plan.run]
        self._workspace = workspace
        self._candidates = candidates
        self._layers = layers_of(self._run)
        self._rule_calls: dict[str, list[ast.Call]] = {}
        rules = [rule for rule in self._run.overrides if rule.scope == "global"]
        self._global = max(reversed(rules), key=lambda rule: len(rule.taken), default=None)

    def _config_argument(self, rule: Override | None) -> tuple[Editor, ast.expr] | None:
        found = self._workspace.call(rule.location if rule else None, _RULES)
        if not found or not rule or getattr(found[1].func, "attr", None) not in _RULES:
            return None
        comes_first = rule.scope == "global" or callee(found[1]) == "set_node_finder"
        given = argument(found[1], 0 if comes_first else 1, "quantization_config")
        return (found[0], given) if given else None

    def change_global(self) -> None:
        found = self._config_argument(self._global)
        if not found or not self._global:
            raise NotEditableError("the global config is not set in your own code")
        editor, given = found
        followers = [self._layers[name] for name in self._global.taken]
        if own := self._own_config(self._plan.everywhere, followers, self._global.dialect, editor.path):
            editor.replace(editor.source.span(given), self._workspace.use(editor, own, given))
            return
        made = resolved(editor.source, given)
        factory = configs.factory_of(made, self._global.dialect)
        switches, steps = configs.split_keys(self._plan.everywhere, factory, self._global.dialect)
        if factory and isinstance(made, ast.Call):
            values = {name: argument(made, factory.parameters.index(name), name) for name in switches}
            for name, value in values.items():
                if value:
                    editor.replace(editor.source.span(value), switches[name])
            if missing := [f"{name}={switches[name]}" for name, value in values.items() if value is None]:
                editor.add_argument(made, ", ".join(missing))
        code = configs.changed(Code("\0"), steps, self._candidates, editor.path)
        before, is_kept, after = self._workspace.use(editor, code, given).partition("\0")
        if steps and is_kept:
            editor.surround(given, before, after)
        elif steps:
            editor.replace(editor.source.span(given), before)

    def change_layers(self) -> None:
        try:
            place = locate(self._run, self._runs, self._workspace, "quantizer")
        except NotEditableError as error:
            raise NotEditableError(str(error), self._snippet()) from None
        if arm.is_the_quantizer(self._run):
            self._write_arm_rules(place)
        else:
            self._write_rules_and_members(place)

    def _write_arm_rules(self, place: Place) -> None:
        rules = {}
        for name, keys in self._plan.layers.items():
            if layer := self._layers.get(name):
                config = None if FLOAT in keys else self._config(layer, keys, place)
                rules[selector_of(layer)] = arm.rule_for(layer, config, self._run, place.editor.quote)
        for selector, rule in rules.items():
            arm.write_rule(selector, rule, place, self._workspace)

    def _write_rules_and_members(self, place: Place) -> None:
        if any(rule.dialect == "arm" for rule in self._run.overrides):
            raise NotEditableError("the Arm quantizer is a member of another one", self._snippet())
        composite = Composite(place, self._workspace)
        members: dict[tuple[str, Code | None], list[Layer]] = defaultdict(list)
        known: dict[tuple[int | None, Keys], Code | None] = {}
        for name, keys in self._plan.layers.items():
            if layer := self._layers.get(name):
                # Only Arm's configs depend on more of a layer than its rule.
                if (layer.override, keys) not in known:
                    known[layer.override, keys] = None if FLOAT in keys else self._config(layer, keys, place)
                config = known[layer.override, keys]
                if composite.exists or place.is_shared or not self._name_rule_works(layer, keys):
                    members[self._dialect(layer), config].append(layer)
                    self._remove_name_rule(layer, place)
                else:
                    self._write_name_rule(layer, config, place)
        if members:
            quote = place.editor.quote
            names = {selector_of(layer) for layers in members.values() for layer in layers}
            composite.write(
                [code for key, layers in members.items() for code in member_for(*key, layers, quote)], names
            )

    def _rule(self, layer: Layer) -> Override | None:
        return self._global if layer.override is None else self._run.overrides[layer.override]

    def _dialect(self, layer: Layer) -> str:
        rule = self._rule(layer)
        return rule.dialect if rule else self._run.config.dialect if self._run.config else "custom"

    def _config(self, layer: Layer, keys: Keys, place: Place) -> Code:
        rule, dialect = self._rule(layer), self._dialect(layer)
        inherited = self._plan.everywhere if rule is self._global else ()
        if own := self._own_config(inherited + keys, [layer], dialect, place.editor.path):
            return own
        if found := self._config_argument(rule):
            editor, given = found
            made = resolved(editor.source, given)
            factory = configs.factory_of(made, dialect)
            if factory and isinstance(made, ast.Call):
                values = dict(zip(factory.parameters, made.args, strict=False))
                values.update((keyword.arg, keyword.value) for keyword in made.keywords if keyword.arg)
                if all(is_valid_at(place, editor, value) for value in values.values()):
                    switches, steps = configs.split_keys(inherited + keys, factory, dialect)
                    texts = {name: inline(editor.source, value) for name, value in values.items()} | switches
                    known = is_valid_at(place, editor, made.func)
                    function = inline(editor.source, made.func) if known else factory.name.name
                    call = f"{function}({', '.join(f'{name}={text}' for name, text in texts.items())})"
                    return configs.changed(
                        Code(call, () if known else (factory.name,)),
                        steps,
                        self._candidates,
                        place.editor.path,
                    )
            if is_valid_at(place, editor, given):
                return self._changed(
                    inline(editor.source, given), inherited + keys, dialect, place.editor.path
                )
        holds_the_rule = arm.is_the_quantizer(self._run) or (
            self._run.config and self._run.config.dialect == dialect
        )
        if rule is self._global and place.variable and holds_the_rule:
            return self._changed(f"{place.variable}.global_config", keys, dialect, place.editor.path)
        raise NotEditableError(
            f"the config that {layer.fqn} has now is not at hand in your code", self._snippet()
        )

    def _own_config(self, keys: Keys, layers: list[Layer], dialect: str, path: str) -> Code | None:
        if dialect != "arm" or not (found := arm.own_config(keys, layers)):
            return None
        return configs.changed(
            found[0], configs.split_keys(found[1], None, dialect)[1], self._candidates, path
        )

    def _changed(self, config: str, keys: Keys, dialect: str, path: str) -> Code:
        return configs.changed(
            Code(config), configs.split_keys(keys, None, dialect)[1], self._candidates, path
        )

    def _name_rule_works(self, layer: Layer, keys: Keys) -> bool:
        dialect, rule = self._dialect(layer), self._rule(layer)
        if layer.fqn != layer.module or not self._run.config or self._run.config.dialect != dialect:
            return False
        if rule and rule.scope == "name" and rule.pattern != layer.fqn:
            return False
        if dialect == "x86":
            return "dynamic" not in keys
        is_unfused = not layer.fused or keys[-1] == "dynamic"
        return dialect == "xnnpack" and layer.op == "linear" and is_unfused and FLOAT not in keys

    def _name_rules(self, layer: Layer, place: Place) -> list[ast.Call]:
        method = _NAME_RULES.get(self._dialect(layer), "")
        if method not in self._rule_calls:
            self._rule_calls[method] = list(place.rule_calls(method))
        named = ((call, argument(call, 0, "module_name")) for call in self._rule_calls[method])
        return [call for call, name in named if isinstance(name, ast.Constant) and name.value == layer.fqn]

    def _write_name_rule(self, layer: Layer, config: Code | None, place: Place) -> None:
        editor = place.editor
        text = self._workspace.use(editor, config, place.start) if config else "None"
        given = [argument(call, 1, "quantization_config") for call in self._name_rules(layer, place)]
        call = f"{_NAME_RULES[self._dialect(layer)]}({string_literal(layer.fqn, editor.quote)}, {text})"
        if any(given):
            for old in filter(None, given):
                editor.rewrite(old, text)
        else:
            place.add_call(call)

    def _remove_name_rule(self, layer: Layer, place: Place) -> None:
        editor, source = place.editor, place.editor.source
        for call in self._name_rules(layer, place) if not place.is_shared else ():
            statement = source.parent(call)
            assert isinstance(call.func, ast.Attribute)
            if not isinstance(statement, ast.Expr) or call.func.value is not receiver(call):
                editor.remove_method_call(call)
            elif editor.stands_alone(statement) and len(block_of(source, statement)) > 1:
                editor.remove(statement)

    def _snippet(self) -> str:
        name, keys = next(iter(self._plan.layers.items()))
        layer, dialect = self._layers[name], self._dialect(self._layers[name])
        config = None
        if FLOAT not in keys:
            config = self._own_config(keys, [layer], dialect, "") or self._changed(
                "config", keys, dialect, ""
            )
        if dialect == "arm":
            return arm.rule_for(layer, config, self._run, '"').inside("quantizer.", "").snippet
        return Composite.around("quantizer", member_for(dialect, config, [layer], '"')).snippet
