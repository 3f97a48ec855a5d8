"""What a worker is asked to run."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path

from qdqlint.report.messages import Allowlist, Request
from qdqlint.session.disk import on_disk
from qdqlint.session.record import Record
from qdqlint.session.remote.launcher import is_a_rank, torchrun_of
from qdqlint.session.target import Target
from qdqlint.settings import Settings, project_root


def request_for(target: Target, settings: Settings, cwd: str, last: Record | None, protect: bool) -> Request:
    """Asks for a run to the script's end, with the seed of the last one."""
    request = Request(
        target.script,
        cwd,
        str(project_root(Path(target.script))),
        target.module,
        settings.args,
        settings.measuring,
        seed=last.seed if last else 0,
        timeout_s=settings.timeout_s,
        memory_limit_mb=settings.memory_limit_mb,
        preload=_leading_imports(target.script) + (last.metadata.libraries if last else ()),
        earlier_setup=last.metadata.setup if last else None,
        torchrun=torchrun_of(settings),
        is_rank=is_a_rank(),
    )
    if not protect:
        return request
    allowlist = (last and last.allowlist) or Allowlist()
    return replace(request, is_protected=not settings.allow_writes, precedent=allowlist)


def _leading_imports(script: str) -> tuple[str, ...]:
    source = on_disk(script)
    names: list[str] = []
    for statement in source.tree.body if source and source.tree else ():
        match statement:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(str(module), _, 0):
                names.append(module)
            case ast.Expr(ast.Constant()) | ast.ImportFrom():
                pass
            case _:
                break
    return tuple(names)
