"""The line on which each module was built."""

from __future__ import annotations

import ast
import copy
import dataclasses
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

from torch import fx, nn

from qdqlint.report import Location, Module
from qdqlint.worker.capture.listening import listener
from qdqlint.worker.capture.patching import wrap
from qdqlint.worker.capture.run_state import state
from qdqlint.worker.capture.usercode import is_user_file, location_of, real_path, stack, user_location

_COMPREHENSIONS = {"<genexpr>", "<listcomp>", "<dictcomp>"}


@dataclass(frozen=True)
class Origin:
    """Where a module was built: the user's line, and the library's if a library's model built it."""

    definition: Location | None = None
    library: Location | None = None
    built_here: bool = True
    """False for a module that was copied or unpickled."""
    summary: str = ""
    class_body: Location | None = None

    def for_copy(self) -> Origin:
        return dataclasses.replace(self, built_here=False)


def record_constructions() -> None:
    def constructing(real: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        real(module, *args, **kwargs)
        if listener() and type(module).__module__ != "torch.fx.graph_module":
            state().remember(module, _origin_on_stack(module, sys._getframe(1)))

    def restoring(real: Callable[..., None], module: nn.Module, saved: Any) -> None:
        real(module, saved)
        if listener():
            state().remember(module, Origin(user_location(), built_here=False))

    wrap(nn.Module, "__init__", constructing)
    wrap(nn.Module, "__setstate__", restoring)


def follow_copies() -> None:
    """Has a copy of a module or a config inherit what the run knows about the original."""

    def copying(real: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        duplicate = real(original, *args, **kwargs)
        state().copy_facts(original, duplicate)
        return duplicate

    wrap(copy, "_reconstruct", copying)
    wrap(fx.GraphModule, "__deepcopy__", copying)


def inherit_origin(replacement: nn.Module, original: nn.Module) -> None:
    state().remember(replacement, state().fact(original, Origin) or Origin(built_here=False))


def _origin_on_stack(module: nn.Module, top: FrameType) -> Origin:
    innermost_user = library = comprehension = None
    for frame in stack(top):
        code = frame.f_code
        owner = None
        if code.co_name == "__init__" and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
        if owner is module:
            continue
        if is_user_file(code.co_filename):
            if isinstance(owner, nn.Module):
                return Origin(location_of(comprehension or frame), library)
            innermost_user = innermost_user or frame
            comprehension = (comprehension or frame) if code.co_name in _COMPREHENSIONS else None
        elif isinstance(owner, nn.Module) and not (library or innermost_user):
            library = Location(real_path(code.co_filename), frame.f_lineno)
    return Origin(location_of(innermost_user) if innermost_user else None, library)


def origins_of(root: nn.Module) -> dict[str, Origin]:
    """By module name. A module whose origin is not known takes its parent's."""
    modules = dict(root.named_modules(remove_duplicate=False))
    origins: dict[str, Origin] = {}
    for name, module in modules.items():
        parent, _, attribute = name.rpartition(".")
        origin = state().fact(module, Origin) or Origin(built_here=False)
        if name and not origin.built_here:
            assigned = assignment_in_class(type(modules[parent]), attribute)
            if assigned and is_user_file(assigned.path):
                origin = Origin(assigned)
            elif assigned:
                origin = Origin(origin.definition, origin.library or assigned)
            elif (above := state().fact(modules[parent], Origin)) and above.definition == origin.definition:
                origin = origins[parent]
        if name and not origin.definition:
            origin = Origin(origins[parent].definition, origin.library)
        cls: type = type(module)
        origins[name] = dataclasses.replace(origin, summary=_summary(module), class_body=_class_body(cls))
    return origins


def tree_of(origins: Mapping[str, Origin]) -> tuple[Module, ...]:
    return tuple(
        Module(name, origin.summary, origin.definition, origin.class_body, origin.library is not None)
        for name, origin in origins.items()
    )


def _summary(module: nn.Module) -> str:
    try:
        details = " ".join(module.extra_repr().split())
    except Exception:  # A module's own code, which `print(model)` would have to survive too.
        details = "..."
    return f"{module._get_name()}({details[:200]})"


def _methods(cls: type) -> list[Any]:
    return [inspect.unwrap(value) for value in vars(cls).values() if inspect.isfunction(value)]


@cache
def _class_body(cls: type) -> Location | None:
    codes = (code for function in _methods(cls) if (code := getattr(function, "__code__", None)))
    own = (code for code in codes if is_user_file(code.co_filename))
    return next((Location(real_path(code.co_filename), code.co_firstlineno) for code in own), None)


def assignment_in_class(cls: type, attribute: str) -> Location | None:
    """Where the class or one of its bases says `self.<attribute> = ...`."""
    return next(filter(None, (_assignments(base).get(attribute) for base in cls.__mro__)), None)


@cache
def _assignments(cls: type) -> dict[str, Location]:
    found: dict[str, Location] = {}
    for function in sorted(_methods(cls), key=lambda function: function.__name__ != "__init__"):
        code = getattr(function, "__code__", None)
        definition = code and _functions(code.co_filename).get(code.co_firstlineno)
        if not code or not definition or not code.co_argcount:
            continue
        for node in ast.walk(definition):
            match node:
                case ast.Attribute(ast.Name(name), attribute, ast.Store()) if name == code.co_varnames[0]:
                    found.setdefault(attribute, Location(real_path(code.co_filename), node.lineno))
    return found


@cache
def _functions(filename: str) -> dict[int, ast.FunctionDef]:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return {}
    functions = (node for node in _statements(tree) if isinstance(node, ast.FunctionDef))
    return {(node.decorator_list[0] if node.decorator_list else node).lineno: node for node in functions}


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Without entering expressions, which are most of a library's file."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, block, ()):
            yield child
            yield from _statements(child)
