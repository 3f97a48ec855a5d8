"""Writes an expression that gives a script's batches from the variables that it has."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qdqlint.worker.capture.variables import MOST_ITEMS, Series, Sketch, Sketches, Variables
from qdqlint.worker.compare.tensors import Batch, is_dense

_Slot = int | str
"""The position or the keyword of an argument."""
_Paths = dict[_Slot, str]


@dataclass(frozen=True)
class DataExpression:
    """Gives a list or a tuple of batches."""

    code: str
    indices: Sequence[int | None]
    """Where each of the batches that were looked for is in it."""


@dataclass(frozen=True)
class _Call:
    """The arguments of one call of the model: tensors, and the code of the others."""

    tensors: Mapping[_Slot, Sketch]
    stacked: Mapping[_Slot, Sketch]
    """The same, as the one row of a tensor of more dimensions."""
    literals: Mapping[_Slot, str]

    @staticmethod
    def of(batch: Batch) -> _Call | None:
        given: dict[_Slot, Any] = {**dict(enumerate(batch.args)), **batch.kwargs}  # type: ignore[dict-item]
        tensors = {slot: x for slot, x in given.items() if isinstance(x, Tensor) and x.numel()}
        literals = {slot: repr(x) for slot, x in given.items() if type(x) in (bool, int, float, type(None))}
        are_plain = all(is_dense(x) and not x.is_quantized for x in tensors.values())
        if not (tensors and are_plain) or len(tensors) + len(literals) < len(given):
            return None
        sketches = {slot: Sketch.of(each) for slot, each in tensors.items()}
        return _Call(sketches, {slot: Sketch.of(each[None]) for slot, each in tensors.items()}, literals)

    def paths_in(self, known: Sketches) -> _Paths | None:
        return self.paths_where(known, lambda slot, each: _is_same(each, self.tensors[slot]))

    def paths_where(self, known: Sketches, fits: Callable[[_Slot, Sketch], bool]) -> _Paths | None:
        paths = {}
        for slot in self.tensors:
            if not (found := [path for path, each in known.items() if fits(slot, each)]):
                return None
            paths[slot] = min(found, key=lambda path: (f'"{slot}"' not in path, path.count("[")))
        return paths

    def written(self, known: Sketches, paths: _Paths, form: str = "{}") -> str:
        """As one batch. `form` makes a path the code of a tensor."""
        codes = dict(self.literals)
        for slot, path in paths.items():
            device = self.tensors[slot].device
            codes[slot] = form.format(path) + f'.to("{device}")' * (device != known[path].device)
        args = [codes[slot] for slot in sorted(slot for slot in codes if isinstance(slot, int))]
        named = ", ".join(f'"{slot}": {code}' for slot, code in codes.items() if isinstance(slot, str))
        positional = f"({', '.join(args)}{',' * (len(args) == 1)})"
        if not named:
            return args[0] if len(args) == 1 else positional
        if args:
            return f"({positional}, {{{named}}})"
        parent = next(iter(paths.values())).rpartition("[")[0]
        fields = {form.format(path) for path in known if path.startswith(f"{parent}[")}
        is_whole = all(code == form.format(f'{parent}["{slot}"]') for slot, code in codes.items())
        is_whole = is_whole and form.endswith("{}") and len(fields) == len(codes)
        return form.format(parent) if is_whole else f"{{{named}}}"


def find_data(variables: Variables, batches: Sequence[Batch]) -> DataExpression | None:
    """The expression that gives most of the batches, and among those the shortest."""
    calls = [_Call.of(batches[index]) for index in range(len(batches))]
    found = [
        *(each for name, series in variables.series.items() for each in _iterating(name, series, calls)),
        *_slicing(variables.tensors, calls),
        *_listing(variables.tensors, calls),
    ]
    return min(found, key=lambda each: (each.indices.count(None), len(each.code)), default=None)


def _is_same(a: Sketch, b: Sketch) -> bool:
    return a.shape == b.shape and a.holds(b)


def _listing(known: Sketches, calls: Sequence[_Call | None]) -> Iterator[DataExpression]:
    codes = [call.written(known, paths) if call and (paths := call.paths_in(known)) else "" for call in calls]
    if listed := list(dict.fromkeys(filter(None, codes))):
        yield DataExpression(f"[{', '.join(listed)}]", [listed.index(x) if x else None for x in codes])


def _iterating(name: str, series: Series, calls: Sequence[_Call | None]) -> Iterator[DataExpression]:
    def place(call: _Call | None) -> int | None:
        return next((index for index, item in enumerate(series.items) if call and call.paths_in(item)), None)

    indices = list(map(place, calls))
    for call, index in zip(calls, indices, strict=True):
        if call and index is not None and (paths := call.paths_in(item := series.items[index])):
            batch, loop = call.written(item, paths, "batch{}"), f"batch in {name}"
            if batch == "batch[0]" and item.keys() == {"[0]", "[1]"}:
                batch, loop = "x", f"x, _ in {name}"
            if series.is_loader and series.length > MOST_ITEMS:
                last = max(each for each in indices if each is not None)
                batch, loop = (
                    call.written(item, paths, "batch{}"),
                    f"_, batch in zip(range({last + 1}), {name})",
                )
            elif batch == "batch":
                yield DataExpression(f"list({name})" if series.is_loader else name, indices)
                return
            yield DataExpression(f"[{batch} for {loop}]", indices)
            return


def _slicing(known: Sketches, calls: Sequence[_Call | None]) -> Iterator[DataExpression]:
    """Tensors that the script takes some rows of at a time, or one item."""
    if not (first := next(filter(None, calls), None)):
        return
    size = next((each.shape[0] for each in first.tensors.values() if each.shape), 1)
    for step, is_stacked in ((size, False), (1, True)):
        parts = [(call.stacked if is_stacked else call.tensors) if call else {} for call in calls]
        leading = next(filter(None, parts))
        for start in dict.fromkeys(x for each in known.values() for x in _starts(each, leading)):
            if paths := _paths_from(known, first, leading, start):
                starts = range(start, max(len(known[path].rows) for path in paths.values()), step)
                indices = [_index_of(part, known, paths, starts) for part in parts]
                code = _sliced(known, first, paths, start, None if is_stacked else step)
                yield DataExpression(code, indices)


def _starts(whole: Sketch, part: Mapping[_Slot, Sketch]) -> list[int]:
    """The first row at which one of the arguments might begin."""
    alike = (x for x in part.values() if x.shape[1:] == whole.shape[1:] and x.rows.dtype == whole.rows.dtype)
    return [row for x in alike for row in (whole.rows == x.rows[0]).all(1).nonzero().flatten()[:1].tolist()]


def _paths_from(known: Sketches, call: _Call, part: Mapping[_Slot, Sketch], start: int) -> _Paths | None:
    return call.paths_where(known, lambda slot, x: x.shape > part[slot].shape and x.holds(part[slot], start))


def _index_of(part: Mapping[_Slot, Sketch], known: Sketches, paths: _Paths, starts: range) -> int | None:
    for index, start in enumerate(starts if part.keys() == paths.keys() else ()):
        if all(known[paths[slot]].holds(each, start) for slot, each in part.items()):
            return index
    return None


def _sliced(known: Sketches, call: _Call, paths: _Paths, start: int, size: int | None) -> str:
    path = next(iter(paths.values()))
    if call.written(known, paths) == path:
        rest = f"{path}[{start}:]" if start else path
        return f"{rest}.split({size})" if size else f"list({rest})"
    i = "row" if any(re.match(r"i\b", each) for each in paths.values()) else "i"
    batch = call.written(known, paths, f"{{}}[{i} : {i} + {size}]" if size else f"{{}}[{i}]")
    return f"[{batch} for {i} in range({start}, len({path}), {size or 1})]"
