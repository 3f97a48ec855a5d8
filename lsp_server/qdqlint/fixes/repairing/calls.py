"""Writes the calls that repair a model, or changes the steps of the call that is there."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from pathlib import Path

from qdqlint.fixes.builder import EditBuilder, FoundCall, NotEditableError, import_of
from qdqlint.fixes.code import Code, UserFunction
from qdqlint.fixes.repairing import places
from qdqlint.fixes.repairing.bundle import PACKAGE
from qdqlint.fixes.repairing.imports import RepairImports, module_beside
from qdqlint.fixes.syntax import is_call_of, own_statement, scope_of
from qdqlint.report import Location, Report, repairs
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import block_of, inline
from qdqlint.source.ranges import callee
from qdqlint.source.text import bound_names

_STEPS = {
    repairs.EQUALIZE: ("first", "equalize", "equalize_modules"),
    repairs.SMOOTH: ("first", "smooth", "smooth_modules"),
    repairs.ACTIVATION_RANGES: ("first", "tune_activation_ranges", "tune_activation_ranges"),
    repairs.WEIGHT_RANGES: ("each_layer", "tune_weight_range", "tune_weight_range"),
    repairs.ROUNDING: ("each_layer", "round_weights", "round_weights"),
    repairs.BIASES: ("each_layer", "correct_bias", "correct_bias"),
}
"""The parameter that takes each repair, and its function for a graph and under `quantize_`."""
_PARAMETERS = ("first", "each_layer")
_FUNCTIONS = {name for _, *names in _STEPS.values() for name in names}

_Steps = Mapping[str, list[str]]


class RepairCalls:
    """The repairs of one fix. `inputs` is the setting, and `main_module` is what follows `-m`."""

    def __init__(
        self,
        fix: SetConfig,
        report: Report,
        builder: EditBuilder,
        inputs: str | None,
        main_module: str | None,
    ) -> None:
        self._report, self._builder, self._inputs, self._main_module = report, builder, inputs, main_module
        self._conversion = report.conversions[fix.conversion_index]
        self._facts = self._conversion.repairs
        self._is_in_place = self._conversion.flow == "torchao"
        self._driver = "repair_quantized" if self._is_in_place else "repair_prepared"
        self._steps: dict[str, list[str]] = {name: [] for name in _PARAMETERS}
        for parameter, *functions in (step for key, step in _STEPS.items() if key in fix.repairs):
            self._steps[parameter].append(functions[self._is_in_place])
        self._names: dict[EditableFile, RepairImports] = {}

    def write(self) -> list[str]:
        """Returns the paths of the files that now need `qdq_repairs.py`. They are in one folder."""
        if found := self._present_call():
            self._change_steps(*found)
        elif self._is_in_place:
            self._add_around_quantize()
        else:
            self._add_around_calibration()
        return [file.path for file, names in self._names.items() if names.needs_the_file]

    def snippet(self) -> Code:
        """It imports from qdqlint, since no file is written with it."""
        count = self._facts.fitted_batches
        part = f"[:{count}]" if count else ""
        if self._is_in_place:
            first, given = "float_weights", f"model, floats, {self._facts.data or 'batches'}{part}"
            lines = ["floats = float_weights(model)", "# Call quantize_ here."]
        else:
            first, given = "record_inputs", f"prepared, inputs{part}"
            lines = ["inputs = record_inputs(prepared)", "# Calibrate here, and convert after the next line."]
        names = sorted([first, self._driver, *(name for each in self._steps.values() for name in each)])
        return Code("\n".join([*lines, self._call(given, str)]), (Import(PACKAGE, ", ".join(names)),))

    def _call(self, given: str, name_of: Callable[[str], str]) -> str:
        rows = [f"rows={self._facts.fitted_rows}"] if self._facts.fitted_rows else []
        steps = {parameter: list(map(name_of, each)) for parameter, each in self._steps.items()}
        return f"{name_of(self._driver)}({', '.join([given, *_keywords(steps), *rows])})"

    def _names_in(self, file: EditableFile) -> RepairImports:
        if file not in self._names:
            self._names[file] = RepairImports(file, module_beside(file, self._report, self._main_module))
        return self._names[file]

    def _add(self, file: EditableFile, place: places.Place, code: Code) -> None:
        self._builder.insert(file, place.statement, code, place.is_after)

    def _add_around_calibration(self) -> None:
        early_file, prepare = places.users_call(self._builder, self._facts.prepared_at, places.PREPARES)
        late_file, convert = places.users_call(self._builder, self._conversion.location, places.CONVERTS)
        if Path(early_file.path).parent != Path(late_file.path).parent:
            raise NotEditableError("the model is prepared and converted by files in different folders")
        early, late = self._names_in(early_file), self._names_in(late_file)
        start, inputs = places.after_prepare(early, prepare), late.fresh("inputs")
        last = places.statement_of(late_file.source, convert)
        is_direct = early is late and places.always_precedes(late_file.source, start.statement, last)
        record = f"{early.function('record_inputs')}({start.model})"
        self._add(early_file, start, Code(f"{inputs} = {record}" if is_direct else record))
        end, count = places.before_convert(late, convert), self._facts.fitted_batches
        call = self._call(f"{end.model}, {inputs}" + f"[:{count}]" * bool(count), late.function)
        if not is_direct:  # Models that were prepared elsewhere may come here too.
            call = f"if {inputs} := {late.function('recorded_inputs')}({end.model}):\n    {call}"
        self._add(late_file, end, Code(call))
        if early is not late:
            early.write(self._builder, prepare)
        late.write(self._builder, min(prepare, convert, key=lambda x: x.lineno) if early is late else convert)

    def _quantize_places(self) -> tuple[EditableFile, list[places.Place]]:
        """In the order of the text. A model may be quantized part by part."""
        conversion = self._conversion
        prefixes: dict[Location | None, str] = {x.used: x.prefix for x in conversion.overrides if x.used}
        prefixes = prefixes or {conversion.location: ""}
        calls = [(*places.users_call(self._builder, at, ["quantize_"]), x) for at, x in prefixes.items()]
        found = [places.around_quantize(file.source, call, prefix) for file, call, prefix in calls]
        if len({scope_of(each.source, call) for each, call, _ in calls}) > 1:
            raise NotEditableError("the model is quantized in several functions")
        return calls[0][0], sorted(found, key=lambda each: each.statement.lineno)

    def _add_around_quantize(self) -> None:
        file, found = self._quantize_places()
        first, last, names = found[0], found[-1], self._names_in(file)
        if not places.always_precedes(file.source, first.statement, last.statement):
            raise NotEditableError(f"line {first.statement.lineno} does not always run")
        floats, batches = names.fresh("floats"), self._batches(names)
        self._add(file, first, Code(f"{floats} = {names.function('float_weights')}({first.model})"))
        call = self._call(f"{last.model}, {floats}, {batches.text}", names.function)
        self._builder.insert(file, last.statement, Code(call, batches.needs), after=True)
        names.write(self._builder, first.statement)

    def _batches(self, names: RepairImports) -> Code:
        count = self._facts.fitted_batches
        if data := self._facts.data:
            return Code(f"{data}[:{count}]" if count else data)
        if not self._inputs:
            raise NotEditableError("the script's batches have no name where it quantizes; set `inputs`")
        path, _, name = self._inputs.rpartition(":")
        needed = import_of(UserFunction(Path(path).resolve(), name, f"{name}()"), names.file)
        batches = (names.imported(needed) if needed else Code(name)).inside("", "()")
        if not count:
            return batches
        islice = names.imported(Import("itertools", "islice"))
        return batches.inside(f"{islice.text}(", f", {count})", *islice.needs)

    def _present_call(self) -> FoundCall | None:
        """One that ran, or one that was written beside the conversion since the run."""
        if self._facts.applied_at:
            return places.users_call(self._builder, self._facts.applied_at, [self._driver])
        if self._is_in_place:
            file, found = self._quantize_places()
            statement = found[-1].statement
        else:
            file, convert = places.users_call(self._builder, self._conversion.location, places.CONVERTS)
            statement = places.statement_of(file.source, convert)
        block = block_of(file.source, statement)
        at = block.index(statement) + (1 if self._is_in_place else -1)
        beside = (x for each in block[max(at, 0) : at + 1] if self._is_ours(each) for x in ast.walk(each))
        calls = (each for each in beside if isinstance(each, ast.Call))
        return next(((file, x) for x in calls if is_call_of(file.source, x, self._driver)), None)

    def _is_ours(self, statement: ast.stmt) -> bool:
        """A branch may be another script's."""
        test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
        is_own_branch = "recorded_inputs" in test or repr(Path(self._report.script).name) in test
        return is_own_branch or isinstance(statement, ast.Expr)

    def _change_steps(self, file: EditableFile, call: ast.Call) -> None:
        """Steps of the user's own stay, behind ours."""
        source, names = file.source, self._names_in(file)
        written = {str(each.arg): each.value for each in call.keywords if each.arg in _PARAMETERS}
        lists = {name: each.elts for name, each in written.items() if isinstance(each, ast.List | ast.Tuple)}
        is_by_position = len(call.args) > 2 + self._is_in_place
        if unpacks(call) or is_by_position or len(lists) < len(written) or not own_statement(source, call):
            raise NotEditableError(f"the steps on line {call.lineno} are not written out as lists")
        names.extend(each for each in source.nodes if callee(call) in bound_names(each))
        ours = {x: [y for y in lists.get(x, ()) if names.original(y) in _FUNCTIONS] for x in _PARAMETERS}
        if {parameter: list(map(names.original, each)) for parameter, each in ours.items()} == self._steps:
            return
        module = inline(source, call.func).removesuffix(callee(call))
        steps = {
            parameter: [module + name if module else names.function(name) for name in each]
            + [inline(source, own) for own in lists.get(parameter, ()) if own not in ours[parameter]]
            for parameter, each in self._steps.items()
        }
        others = [f"{x.arg}={inline(source, x.value)}" for x in call.keywords if x.arg not in _PARAMETERS]
        given = [*(inline(source, each) for each in call.args), *_keywords(steps), *others]
        file.replace(source.span(call), f"{inline(source, call.func)}({', '.join(given)})")
        names.write(self._builder, call, [step for each in ours.values() for step in each])


def _keywords(steps: _Steps) -> list[str]:
    return [f"{parameter}=[{', '.join(each)}]" for parameter, each in steps.items() if each]
