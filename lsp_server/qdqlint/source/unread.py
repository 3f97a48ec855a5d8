"""Finds the variables and options of a file that lose their effect by an edit."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from qdqlint.source.text import Source


def no_longer_read(before: Source, after: Source) -> list[str]:
    """Such as `BITS` or `args.scheme`: the file still defines them, but only `before` reads them."""
    defined, still_read = set(_defined(after)), set(_reads(after))
    lost = [each for each in _reads(before) if each not in still_read and each.split(".")[0] in defined]
    return [each for each in dict.fromkeys(lost) if each.rpartition(".")[0] not in lost]


def _defined(source: Source) -> Iterator[str]:
    for node in source.nodes:
        match node:
            case ast.Name(name, ast.Store()):
                yield name
            case ast.FunctionDef(name, arguments):
                yield name
                yield from _parameters(arguments)


def _reads(source: Source) -> Iterator[str]:
    for node in source.nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and not _is_a_lambdas(source, node):
            yield node.id
            if isinstance(parent := source.parent(node), ast.Attribute) and not _is_called(source, parent):
                yield f"{node.id}.{parent.attr}"


def _is_a_lambdas(source: Source, name: ast.Name) -> bool:
    around = (each for each in source.ancestors(name) if isinstance(each, ast.Lambda))
    return any(name.id in _parameters(each.args) for each in around)


def _is_called(source: Source, node: ast.expr) -> bool:
    return isinstance(call := source.parent(node), ast.Call) and call.func is node


def _parameters(arguments: ast.arguments) -> list[str]:
    return [each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)]
