"""Writes a plan as `.qconfig` assignments, ahead of the call that reads them.

An assignment beats every entry of a `qconfig_spec`, so it serves `quantize_dynamic` as well. Among static
layers, a qconfig of None alone would hand a float layer a quantized tensor, so that layer also gets stubs.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass

from qdqlint.fixes.custom import custom_config
from qdqlint.fixes.lookup import layers_of
from qdqlint.fixes.place import argument
from qdqlint.fixes.plan import Keys, Plan
from qdqlint.fixes.pt2e.definitions import percentile_observer
from qdqlint.fixes.workspace import Code, Definition, NotEditableError, Workspace
from qdqlint.report import Layer, Override, QParams, Report
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.source.edits import Editor, Import, string_literal
from qdqlint.source.layout import inline, primary
from qdqlint.source.ranges import callee

_LIBRARY = "torch.ao.quantization"
_ENTRY_POINTS = ("prepare", "prepare_qat", "quantize", "quantize_qat", "quantize_dynamic")
_SAME_MODEL = ("eval", "train", "cpu", "to")
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return)
_INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_OBSERVERS = {"min-max": "MinMaxObserver", "histogram": "HistogramObserver"}
_DYNAMIC = {"per-channel": "per_channel_dynamic_qconfig", "float16": "float16_dynamic_qconfig"}
_DYNAMIC_TYPES = {name.lower(): name for name in ("Linear", "LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell")}

_KEEP_FLOAT = Definition(
    "keep_float",
    '''\
def keep_float(model, name, qconfig):
    """Dequantizes ahead of the layer, and quantizes again after it."""
    layer = model.get_submodule(name)
    between_stubs = torch.nn.Sequential(DeQuantStub(), layer, QuantStub())
    between_stubs.qconfig = qconfig
    layer.qconfig = None
    model.set_submodule(name, between_stubs)''',
    (Import("torch"), Import(_LIBRARY, "DeQuantStub"), Import(_LIBRARY, "QuantStub")),
)


@dataclass(frozen=True)
class _Place:
    editor: Editor
    call: ast.Call
    statement: ast.stmt
    model: str


def spell(plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> None:
    _Speller(plan, report, workspace, candidates).write()


class _Speller:
    def __init__(self, plan: Plan, report: Report, workspace: Workspace, candidates: str | None) -> None:
        self._plan = plan
        self._run = run = report.conversions[plan.run]
        self._workspace = workspace
        self._candidates = candidates
        assert run.config
        self._config = run.config
        self._is_dynamic = run.config.dialect == "dynamic"
        layers = layers_of(run)
        self._swaps = [(layers[name], keys) for name, keys in plan.layers.items() if name in layers]

    def write(self) -> None:
        place = self._place()
        lines = self._change_global(place) if self._plan.everywhere else []
        for layer, keys in self._swaps:
            lines += self._change_layer(layer, keys, place)
        if lines:
            texts = [self._workspace.use(place.editor, line, place.statement) for line in lines]
            place.editor.add_before(place.statement, "\n".join(texts))

    def _place(self) -> _Place:
        found = self._workspace.call(self._config.built, _ENTRY_POINTS)
        if not found:
            raise self._not_editable("a library prepares the model, so there is no line of yours to edit")
        editor, call = found
        model = _underlying(argument(call, 0, "model"))
        if model is None:
            raise self._not_editable("the model has no name where it is handed over")
        around = list(editor.source.ancestors(call))
        statement = next(each for each in around if isinstance(each, ast.stmt))
        is_simple = isinstance(statement, _SIMPLE) and not any(
            isinstance(each, _INNER_SCOPES) for each in around
        )
        if not is_simple or not editor.stands_alone(statement):
            raise self._not_editable("the model is not handed over in a statement of its own")
        return _Place(editor, call, statement, inline(editor.source, model))

    def _not_editable(self, reason: str) -> NotEditableError:
        lines = [self._line(layer, keys, "model", '"', "") for layer, keys in self._swaps]
        if self._plan.everywhere:
            value = self._changed("model.qconfig", self._plan.everywhere, self._typical(), "")
            lines.insert(0, value.inside("qconfig = " if self._is_dynamic else "model.qconfig = ", ""))
        needs = tuple(need for line in lines for need in line.needs)
        return NotEditableError(reason, Code("\n".join(line.text for line in lines), needs).snippet)

    def _rule(self, layer: Layer) -> Override | None:
        return None if layer.override is None else self._run.overrides[layer.override]

    def _followers(self) -> list[Layer]:
        return [layer for layer in self._run.layers if (rule := self._rule(layer)) and rule.scope == "global"]

    def _typical(self) -> Layer:
        return next(each for each in self._followers() if each.candidate(self._plan.everywhere[-1]))

    def _assignment(self, rule: Override | None) -> tuple[Editor, ast.Assign] | None:
        """The rule's statement, if it sets nothing else."""
        if not rule or rule.dialect != "eager":
            return None
        if sum(each.location == rule.location for each in self._run.overrides) > 1:
            return None
        found = self._workspace.assignment(rule.location)
        targets = found[1].targets if found else []
        return found if [getattr(each, "attr", None) for each in targets] == ["qconfig"] else None

    def _change_global(self, place: _Place) -> list[Code]:
        keys, layer = self._plan.everywhere, self._typical()
        if found := self._assignment(self._rule(layer)):
            self._rewrite(*found, keys, layer)
            return []
        value = self._changed(f"{place.model}.qconfig", keys, layer, place.editor.path)
        if (rule := self._rule(layer)) and rule.dialect == "eager":
            return [value.inside(f"{place.model}.qconfig = ", "")]
        editor, text = place.editor, self._workspace.use(place.editor, value, place.statement)
        match spec := argument(place.call, 1, "qconfig_spec"):
            case ast.Call(ast.Attribute(ast.Name("dict"), "fromkeys"), [_, old]):
                editor.replace(editor.source.span(old), text)
            case None | ast.Constant(None):
                names = dict.fromkeys(_DYNAMIC_TYPES.get(each.op, "Linear") for each in self._followers())
                entries = Code(", ".join(f"torch.nn.{name}: {text}" for name in names), (Import("torch"),))
                written = self._workspace.use(editor, entries.inside("{", "}"), place.statement)
                if spec:
                    editor.replace(editor.source.span(spec), written)
                else:
                    editor.add_argument(place.call, f"qconfig_spec={written}")
            case _:
                editor.surround(spec, "dict.fromkeys(", f", {text})")
        return []

    def _change_layer(self, layer: Layer, keys: Keys, place: _Place) -> list[Code]:
        rule = self._rule(layer)
        own = self._assignment(rule) if rule and rule.pattern == layer.module else None
        if own and (FLOAT not in keys or not layer.output_qparams):
            self._rewrite(*own, keys, layer)
            return []
        return [self._line(layer, keys, place.model, place.editor.quote, place.editor.path)]

    def _rewrite(self, editor: Editor, assignment: ast.Assign, keys: Keys, layer: Layer) -> None:
        source, base, fields = editor.source, assignment.value, {}
        if isinstance(base, ast.Call) and isinstance(base.func, ast.Attribute) and callee(base) == "_replace":
            fields = {each.arg: Code(inline(source, each.value)) for each in base.keywords if each.arg}
            base = base.func.value if len(fields) == len(base.keywords) else base
        value = self._changed(primary(source, base), keys, layer, editor.path, fields)
        editor.rewrite(assignment.value, self._workspace.use(editor, value, assignment))

    def _line(self, layer: Layer, keys: Keys, model: str, quote: str, path: str) -> Code:
        def qconfig_of(name: str) -> str:
            return (
                f"{model}.get_submodule({string_literal(name, quote)}).qconfig"
                if name
                else f"{model}.qconfig"
            )

        rule = self._rule(layer)
        now = qconfig_of(rule.pattern if rule else "")
        if FLOAT in keys and layer.output_qparams:
            return Code(f"keep_float({model}, {string_literal(layer.module, quote)}, {now})", (_KEEP_FLOAT,))
        return self._changed(now, keys, layer, path).inside(f"{qconfig_of(layer.module)} = ", "")

    def _changed(
        self, qconfig: str, keys: Keys, layer: Layer, path: str, replaced: dict[str, Code] | None = None
    ) -> Code:
        """`replaced` are the fields that the text had already changed in `qconfig`."""
        base, fields = Code(qconfig), dict(replaced or {})
        for key in keys:
            if key == FLOAT:
                return Code("None")
            if key.startswith(CUSTOM):
                base, fields = custom_config(key, self._candidates, path), {}
            elif self._is_dynamic:
                base, fields = _name(_DYNAMIC[key]), {}
            elif key == "per-channel":
                kind = "fake_quant" if self._config.dialect == "qat" else "observer"
                fields["weight"] = _name(f"default_per_channel_weight_{kind}")
            else:
                assert layer.output_qparams
                fields["activation"] = _observer(key, layer.output_qparams)
        if not fields:
            return base
        arguments = ", ".join(f"{name}={code.text}" for name, code in fields.items())
        return base.inside(
            "", f"._replace({arguments})", *(n for code in fields.values() for n in code.needs)
        )


def _name(name: str) -> Code:
    return Code(name, (Import(_LIBRARY, name),))


def _observer(kind: str, now: QParams) -> Code:
    """Another kind of observer, for the same integers."""
    percentile = percentile_observer(_LIBRARY)
    cls = _name(_OBSERVERS[kind]) if kind in _OBSERVERS else Code(percentile.name, (percentile,))
    options = ["dtype=torch.qint8"] * (now.dtype == "int8")
    options += ["qscheme=torch.per_tensor_symmetric"] * bool(now.symmetric)
    needs = [Import("torch")] * bool(options)
    if (now.quant_min, now.quant_max) not in ((0, 255), (-128, 127)):
        options.append(f"quant_min={now.quant_min}, quant_max={now.quant_max}")
    return cls.inside("", f".with_args({', '.join(options)})", *needs) if options else cls


def _underlying(model: ast.expr | None) -> ast.expr | None:
    """`model` for `copy.deepcopy(model).eval()`."""
    match model:
        case ast.Name() | ast.Attribute() | ast.Subscript():
            return None if any(isinstance(each, ast.Call) for each in ast.walk(model)) else model
        case ast.Call(ast.Attribute(receiver, method)) if method in _SAME_MODEL:
            return _underlying(receiver)
        case ast.Call(args=[original]) if callee(model) == "deepcopy":
            return _underlying(original)
    return None
