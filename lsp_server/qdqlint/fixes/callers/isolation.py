"""Makes an edit of a shared function hold for one script, which asks for it by an optional parameter."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.callers.branches import Branches
from qdqlint.fixes.callers.others import OtherScripts, is_main_block
from qdqlint.fixes.syntax import argument, is_call_of, top_level_statement
from qdqlint.report import Report
from qdqlint.source.edits import EditableFile, FileEdit, edit_between, string_literal
from qdqlint.source.layout import punctuation
from qdqlint.source.text import Source, parsed

_PARAMETER = "tuned_for"
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_ADDITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def for_this_script(
    edits: Sequence[FileEdit], report: Report, builder: EditBuilder, others: OtherScripts
) -> list[FileEdit]:
    """`edits` as they are, unless another script would get their effect too."""
    isolation = _Isolation(edits, report, builder, others)
    for edit in edits:
        if edit.path != report.script and edit.source.is_python:
            isolation.add_branches(edit)
    return isolation.finish()


class _Isolation:
    """Edits the edited texts once more."""

    def __init__(
        self, edits: Sequence[FileEdit], report: Report, builder: EditBuilder, others: OtherScripts
    ) -> None:
        self._edits = {edit.path: edit for edit in edits}
        self._report, self._builder = report, builder
        self._others = others
        self._files: dict[str, EditableFile] = {}
        self._branched: list[tuple[str, str, str]] = []
        """The file and the name of each function that got a branch, and a script that shares it."""
        self._passing: set[_Function] = set()

    def _file(self, path: str) -> EditableFile:
        if path not in self._files:
            source = (
                parsed(self._edits[path].after) if path in self._edits else self._builder.file(path).source
            )
            self._files[path] = EditableFile(path, source)
        return self._files[path]

    def _script_name(self, file: EditableFile) -> str:
        return string_literal(Path(self._report.script).name, file.quote)

    def add_branches(self, edit: FileEdit) -> None:
        file, old = self._file(edit.path), edit.source
        assert old.tree
        assert file.source.tree
        before, after = (list(map(ast.dump, each.body)) for each in (old.tree, file.source.tree))
        added = [each for each in file.source.tree.body if ast.dump(each) not in before]
        removed = [each for each in old.tree.body if ast.dump(each) not in after]
        for each in (*added, *removed):
            if not isinstance(each, _ADDITIONS) and (other := self._others.user_of(edit.path, each)):
                raise self._refusal(other, "it is set when the module is imported")
        branches, earlier = Branches(old, file, f"{_PARAMETER} == {self._script_name(file)}"), _functions(old)
        for name, function in _functions(file.source).items():
            is_changed = name in earlier and ast.dump(earlier[name]) != ast.dump(function)
            if is_changed and (other := self._sharer(file, function)):
                try:
                    if ast.dump(earlier[name].args) != ast.dump(function.args):
                        raise NotEditableError("it is the default of a parameter")
                    if branches.add(earlier[name].body, function.body):
                        self._branched.append((edit.path, name, other))
                except NotEditableError as error:
                    raise self._refusal(other, str(error)) from None

    def _sharer(self, file: EditableFile, node: ast.AST) -> str | None:
        return self._others.user_of(file.path, top_level_statement(file.source, node))

    def _refusal(self, other: str, reason: str) -> NotEditableError:
        """Its code to paste is the lines that the edit would have written."""
        lines = []
        for edit in self._edits.values():
            lines += [each.text.strip() for each in edit_between(edit.path, edit.before, edit.after).edits]
        message = f"{other} uses this config too, and it cannot be changed for one script: {reason}"
        return NotEditableError(message, "\n\n".join(filter(None, lines)))

    def finish(self) -> list[FileEdit]:
        if not self._branched:
            return list(self._edits.values())
        # A call that has to pass the parameter on may be in a statement that has just moved into a branch.
        self._apply()
        for path, name, other in self._branched:
            file = self._file(path)
            self._add_parameter(file, _functions(file.source)[name], other)
        self._apply()
        return [edit for edit in self._edits.values() if edit.edits]

    def _apply(self) -> None:
        for path, file in self._files.items():
            if (edit := file.finish()).edits:
                before = self._edits[path].before if path in self._edits else edit.before
                self._edits[path] = edit_between(path, before, edit.after)
        self._files.clear()

    def _add_parameter(self, file: EditableFile, function: _Function, other: str) -> None:
        if function in self._passing:
            return
        self._passing.add(function)
        if all(each.arg != _PARAMETER for each in (*function.args.args, *function.args.kwonlyargs)):
            _declare(file, function)
        if not (calls := list(self._calls_of(file, function))):
            raise self._refusal(other, f"no call of {function.name} is written out")
        for caller, call in calls:
            if argument(call, None, _PARAMETER):
                continue
            functions = [each for each in caller.source.ancestors(call) if isinstance(each, _Function)]
            if not (sharer := self._sharer(caller, call)):
                caller.add_last(call, f"{_PARAMETER}={self._script_name(caller)}")
            elif functions:
                caller.add_last(call, f"{_PARAMETER}={_PARAMETER}")
                self._add_parameter(caller, functions[-1], sharer)
            else:
                raise self._refusal(sharer, f"{function.name} is called when the module is imported")

    def _calls_of(self, home: EditableFile, function: _Function) -> Iterator[tuple[EditableFile, ast.Call]]:
        owner = home.source.parent(function)
        is_method = isinstance(owner, ast.ClassDef) and function.name != "__init__"
        name = owner.name if isinstance(owner, ast.ClassDef) and not is_method else function.name
        for path, text in self._report.sources.items():
            if name not in text or not path.endswith(".py"):
                continue
            file = self._file(path)
            source = file.source
            for call in source.calls_by_end.values():
                if path != self._report.script and is_main_block(top_level_statement(source, call)):
                    continue
                if is_method and isinstance(call.func, ast.Attribute):
                    # `library.quantize(...)` may share no more than its name with the method.
                    receiver = source.top_level_names.get(ast.unparse(call.func).partition(".")[0])
                    if call.func.attr == name and not isinstance(receiver, ast.Import):
                        yield file, call
                elif not is_method and is_call_of(source, call, name) and self._is_ours(file, call, home):
                    yield file, call

    def _is_ours(self, file: EditableFile, call: ast.Call, home: EditableFile) -> bool:
        """Whether the call's function comes from `home`, and is no namesake from elsewhere."""
        first = ast.unparse(call.func).partition(".")[0]
        imports = (each for each in file.source.nodes if isinstance(each, ast.Import | ast.ImportFrom))
        for statement in imports:
            for alias in statement.names:
                if first == (alias.asname or alias.name).partition(".")[0] or alias.name == "*":
                    origin = f"{getattr(statement, 'module', None) or ''}.{alias.name}".split(".")
                    if {Path(home.path).stem, Path(home.path).parent.name} & set(origin):
                        return True
        return file is home and isinstance(call.func, ast.Name)


def _functions(source: Source) -> dict[str, _Function]:
    """Those of the module and of its classes, by their dotted names."""
    found = {}
    for statement in source.tree.body if source.tree else ():
        prefix = f"{statement.name}." if isinstance(statement, ast.ClassDef) else ""
        for each in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if isinstance(each, _Function):
                found[prefix + each.name] = each
    return found


def _declare(file: EditableFile, function: _Function) -> None:
    """As the last parameter, or ahead of `**options`, so that no argument changes its position."""
    source, parameters, text = file.source, function.args, f"{_PARAMETER}=None"
    start = source.offset(source.span(function).start)
    if parameters.kwarg:
        stars = source.text.rindex("**", start, source.offset(source.span(parameters.kwarg).start))
        file.insert(source.position(stars), f"{text}, ")
        return
    written = [each for each in ast.iter_child_nodes(parameters) if isinstance(each, ast.arg | ast.expr)]
    if not written:
        file.insert(source.position(source.text.index("(", start) + 1), text)
        return
    end = max(source.span(each).end for each in written)
    # Up to the closing bracket there may be a `/`, and brackets that group the last default.
    rest = punctuation(source, end, source.span(function.returns or function.body[0]).start)
    inside = rest[: rest.rindex(")", 0, rest.find("->" if function.returns else ":"))]
    length = max(inside.rfind(")"), inside.rfind("/")) + 1
    file.insert(source.position(source.offset(end) + length), f", {text}")
