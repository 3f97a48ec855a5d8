"""The table that a plan is chosen from: a row for each layer, or for those that must share a format."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from qdqlint.planner.moves import (
    Freedom,
    LayerMoves,
    Library,
    Move,
    ends_static_activations,
    layer_moves,
)
from qdqlint.report import Conversion, Layer
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import FLOAT, FLOAT16, FUSE_NORM, REDUCE_RANGE
from qdqlint.report.output import Loss

Ban = tuple[str | None, str]
"""A layer, and a key that it must not get. None in the layer's place stands for the default."""
_ACTIVATIONS_MATTER = 0.2
_BROKEN_DB = 15.0
_OTHER_WIDTHS = (REDUCE_RANGE, "int16")
"""The keys that give static activations fewer or more bits."""


@dataclass(frozen=True)
class Row:
    """The moves of some layers. The first is what they get if no exception names them."""

    layers: tuple[str, ...]
    moves: tuple[Move, ...]
    follows_default: bool
    present_key: str | None = None
    """That of the format which all of its layers have now."""

    @property
    def pattern(self) -> str:
        """Equal for the same place in each block of a model, which one pattern can name."""
        return re.sub(r"(?<![^.])\d+(?![^.])", "*", self.layers[0])


@dataclass(frozen=True)
class Table:
    """All rows under one default for the activations, which changes what every other move is worth."""

    activation_key: str | None
    rows: tuple[Row, ...]


def suffers_in_activations(layer: Layer) -> bool:
    if layer.has_wrong_kernel:
        # Between quantized tensors, FX gives an op without a weight its kernel anyway.
        return not layer.weight_qparams
    return bool(layer.wipes) or layer.impact_share_of("weight") < 1 - _ACTIVATIONS_MATTER


def is_broken(layer: Layer) -> bool:
    return layer.has_wrong_kernel and (layer.local_sqnr_db or 0.0) < _BROKEN_DB


def _at_no_price(move: Move) -> Move:
    """The speed of a kernel that gives wrong results is worth nothing."""
    return replace(move, slowdown=0.0, floats=0)


class TableBuilder:
    """Makes the tables of one conversion."""

    def __init__(self, conversion: Conversion, loss: Loss, library: Library, freedom: Freedom) -> None:
        self._library = library
        self._layers = layer_moves(conversion, loss, library, freedom)
        groups: dict[Hashable, list[LayerMoves]] = defaultdict(list)
        for name, each in self._layers.items():
            first = self._layers[(each.layer.quantized and each.layer.input_group) or name].layer
            groups[conversion.name_in_config(first)].append(each)
        self._groups = list(groups.values())
        self._group_of = {each.layer.fqn: group for group in self._groups for each in group}
        stubs = ((x.kernel_readers or (), x.fqn) for x in conversion.layers if x.op == "quantize")
        self._stubs_by_reader = {readers[0]: stub for readers, stub in stubs if len(readers) == 1}
        self.followers = {layer.fqn for layer in conversion.followers() if layer.quantized}

    def default_activation_keys(self) -> list[str]:
        keys = (key for name in self.followers for key in self._layers[name].activation_keys)
        return sorted(set(keys) - {FLOAT})

    def default_loss(self, activation_key: str) -> float:
        """The loss under that default alone, which is quicker to tell than its table is to build."""
        ends_static = self._ends_static(activation_key)
        return sum(
            self._default_move(each, activation_key, ends_static).loss for each in self._layers.values()
        )

    def table(self, activation_key: str | None, bans: Collection[Ban], mixes_activations: bool) -> Table:
        """Without `mixes_activations`, an exception can only choose a format for the weight."""
        ends_static = self._ends_static(activation_key)
        rows = (self._row(x, activation_key, ends_static, bans, mixes_activations) for x in self._groups)
        return Table(activation_key, tuple(rows))

    def _ends_static(self, key: str | None) -> bool:
        found = [each for name in self.followers if key and (each := self._layers[name].candidates.get(key))]
        return bool(found) and all(map(ends_static_activations, found))

    def _row(
        self, group: list[LayerMoves], key: str | None, ends_static: bool, bans: Collection[Ban], mixes: bool
    ) -> Row:
        defaults = [self._default_move(each, key, ends_static) for each in group]
        others: list[dict[Keys, list[Move]]] = []
        for each, default in zip(group, defaults, strict=True):
            is_fixed = default.activation_key == FLOAT or (ends_static and not each.layer.weight_qparams)
            moves = [] if is_fixed else list(self._weight_moves(each, default.activation_key))
            if mixes and not is_fixed:
                moves += self._activation_moves(each, key, ends_static)
            others.append(defaultdict(list))
            for move in moves:
                if not any((each.layer.fqn, own) in bans for own in move.keys):
                    others[-1][move.keys].append(move)
        first = reduce(Move.beside, defaults)
        shared = (keys for keys in others[0] if keys != first.keys and all(keys in x for x in others))
        alike = (x for keys in shared for x in zip(*(by_keys[keys] for by_keys in others), strict=False))
        names = tuple(each.layer.fqn for each in group)
        present_keys = {each.present_key for each in group}
        return Row(
            names,
            (first, *dict.fromkeys(reduce(Move.beside, each) for each in alike)),
            self.followers.issuperset(names),
            present_keys.pop() if len(present_keys) == 1 else None,
        )

    def _default_move(self, each: LayerMoves, key: str | None, ends_static: bool) -> Move:
        """Without static activations an add goes to float, and so does what a float op makes for a linear."""
        layer = each.layer
        if key is None:
            return each.present
        if ends_static and not layer.weight_qparams:
            ends = [layer.fqn] if layer.quantized else layer.readers
            is_spared = bool(ends) and self.followers.issuperset(ends)
            return replace(each.present, loss=0.0) if is_spared else each.present
        if layer.fqn not in self.followers:
            # A tensor that enters the model takes the observer of its readers.
            is_passed_on = not layer.quantized and self.followers.issuperset(layer.readers)
            move = each.move(key) if is_passed_on and key in each.candidates else None
            return replace(move, activation_key=None, changes_activations=False) if move else each.present
        if key in each.candidates and (move := each.move(key)):
            return replace(move, changes_activations=False)
        # The library would leave such a layer in float without a word, so the plan says it and pays for it.
        is_spared = self._library.spares_unfit_layers and self._library.is_whole_config(key)
        falls = ends_static and not is_spared and FLOAT in each.candidates
        return (each.move(FLOAT) if falls else None) or each.present

    def _weight_moves(self, each: LayerMoves, inherited: str | None) -> Iterator[Move]:
        is_whole = self._library.is_whole_config
        if inherited is None:
            yield from each.weight_moves(None)
        elif is_whole(inherited):  # A mere format would be laid over that config, and not replace it.
            yield from (move for move in each.weight_moves(None) if is_whole(move.keys[0]))
        elif each.combines(inherited):
            moves = each.weight_moves(inherited)
            yield from (replace(move, changes_activations=False) for move in moves)

    def _activation_moves(self, each: LayerMoves, key: str | None, ends_static: bool) -> Iterator[Move]:
        for own in each.activation_keys:
            if not _can_be_an_exception(each, own, key) or (ends_static and own not in (FLOAT, FLOAT16)):
                continue
            combined = each.weight_moves(own) if each.combines(own) else ()
            for move in filter(None, (each.move(own), *combined)):
                if each.candidates[own].changes_activations and not ends_static:
                    ways = self._with_readers(each, own, move)
                else:
                    ways = self._between_stubs(each, key, move) if own == FLOAT else [move]
                yield from map(_at_no_price, ways) if is_broken(each.layer) else ways

    def _between_stubs(self, each: LayerMoves, default: str | None, move: Move) -> list[Move]:
        """In eager mode a float layer's output is still rounded, unless its readers go to float too."""
        ways, names = [move], each.layer.kernel_readers
        readers = list(_of_readers((self._layers[name] for name in names or ()), [FLOAT]))
        if names is not None and len(readers) == len(names):
            loss = min(move.loss, each.share * each.layer.impact_share_of("input"))
            unrounded = reduce(Move.beside, readers, replace(move, loss=loss))
            ways = [move, unrounded] if readers else [unrounded]
        return [self._with_stub(each, default, way) for way in ways]

    def _with_stub(self, each: LayerMoves, default: str | None, move: Move) -> Move:
        """A layer that goes to float also ends the loss of a stub that it alone reads."""
        if not (stub := self._stubs_by_reader.get(each.layer.fqn)):
            return move
        ended = self._default_move(self._layers[stub], default, ends_static=False).loss
        return replace(move, loss=move.loss - ended, readers=(*move.readers, (stub, FLOAT)))

    def without_idle_moves(self, rows: Sequence[Row], moves: Sequence[Move]) -> list[Move]:
        """A stub that goes to float with its reader gains nothing by another observer."""
        idle = {name for move in moves for name, _ in move.readers} & set(self._stubs_by_reader.values())
        pairs = zip(rows, moves, strict=True)
        return [move if idle.isdisjoint(row.layers) else row.moves[0] for row, move in pairs]

    def without_repeated_readers(self, rows: Sequence[Row], moves: Sequence[Move]) -> list[Move]:
        """A reader that changes for its own sake too, or for several layers, is paid for once."""
        pairs = zip(rows, moves, strict=True)
        paid = {(name, move.activation_key) for row, move in pairs for name in row.layers}
        stubs, found = set(self._stubs_by_reader.values()), []
        for move in moves:
            repeated: list[Move] = []
            for name, key in move.readers:
                if name not in stubs and not paid.isdisjoint({(name, key), (name, FLOAT)}):
                    repeated += _of_readers([self._layers[name]], [key])
                paid.add((name, key))
            found.append(reduce(Move.less, repeated, move))
        return found

    def _with_readers(self, each: LayerMoves, key: str, move: Move) -> list[Move]:
        """A tensor stays quantized while any layer at either end asks for it, so its readers change too.

        A dynamic reader rounds it again, so there is also a move with the readers in float.
        """
        layer = each.layer
        if not (suffers_in_activations(layer) or move.weight_key):
            # Where the weight does the harm, the readers are left alone, and the output's error with them.
            kept = layer.impact_share_of("output") * bool(layer.readers)
            if not any(other.loss < each.share / 2 for other in each.weight_moves(None)):
                return [replace(move, loss=max(move.loss, kept * each.share))] * layer.quantized
        if ends_static_activations(each.candidates[key]):
            ways, others = [["dynamic", FLOAT], [FLOAT]], list(layer.readers)
        else:  # An observer that layers share changes only if all of them do.
            sharers = (name for name in layer.sharers if self._layers[name].layer.quantized)
            ways, others = [[key]], [*layer.readers, *sharers]
        groups = (self._group_of[name] for name in others)
        readers = dict.fromkeys(x for group in groups if each not in group for x in group)
        moves = (reduce(Move.beside, _of_readers(readers, choices), move) for choices in ways)
        return [each for each in moves if layer.quantized or each.readers]


def _can_be_an_exception(each: LayerMoves, own: str, default: str | None) -> bool:
    """Whether a layer can have these activations as an exception to that default."""
    # A kernel saturates by the range of its input, which only the default can change.
    if own in (default, REDUCE_RANGE) or each.candidates[own].is_global:
        return False
    if default == FUSE_NORM:  # Its estimates are those of the layers before they are fused.
        return False
    if default in _OTHER_WIDTHS:  # Another observer was estimated at the present width.
        return not each.is_an_observer(own)
    # An algorithm such as SmoothQuant calibrates every quantized input, and fails on a dynamic one.
    found = each.candidates.get(default) if default else None
    return not (found and found.is_global and own == "dynamic")


def _of_readers(readers: Iterable[LayerMoves], choices: Sequence[str]) -> Iterator[Move]:
    """What each reader adds to a move, with the first of these keys that it can take."""
    for reader in readers:
        moves = (reader.move(choice) for choice in choices if choice in reader.candidates)
        if found := next(filter(None, moves), None):
            key, added = found.keys[0], found.bytes - reader.layer.weight_bytes
            yield replace(
                found, loss=reader.loss_in_input(key), bytes=added, readers=((reader.layer.fqn, key),)
            )
