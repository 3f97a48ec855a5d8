"""Finds the plans that are worth a trial."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

from qdqlint.planner.cancellation import QuadraticLoss
from qdqlint.planner.moves import Freedom, Library, Move, quantized_weights
from qdqlint.planner.plan import (
    ACTIVATION_DB,
    FLOAT_DB,
    RELUCTANT_FLOAT_DB,
    RULE_DB,
    Family,
    Plan,
    penalty_db,
)
from qdqlint.planner.shortening import Objective, Shortener, solve_rows
from qdqlint.planner.table import Ban, Row, Table, TableBuilder, is_broken
from qdqlint.report import Conversion
from qdqlint.report.candidate import Keys
from qdqlint.report.layer import FLOAT, FLOAT16, HISTOGRAM, REDUCE_RANGE
from qdqlint.report.output import Loss

MOST_FLOAT_SHARE = 0.9
"""A plan that returns more of the quantized weights to float has only undone the quantization."""
SIZE_DB = 40.0
"""What doubling the size is worth, at the rate of 6 dB for each bit of about seven."""
_DB_PER_PART = 10 / math.log(10)
_SHORTER_EDIT_DB = 1.0
"""The most that a plan for a target pays, in size, for a shorter edit."""
_ACTIVATION_DEFAULTS = 3
_HIDDEN_BY_WEIGHTS = (REDUCE_RANGE, HISTOGRAM)
"""Defaults that may gain only under better weights, which saturate a kernel or leave the ranges to matter."""
_LEAST_LOSS = 1e-15
_DOMINANT = 0.75
_LOWER_REFERENCES = (1, 1 / 3, 1 / 10, 1 / 30, 1 / 100)


def free_bytes(conversion: Conversion) -> int:
    """The size up to which a model counts as being no larger: 1% or 64 KB more."""
    return conversion.weight_bytes + max(conversion.weight_bytes // 100, 64 << 10)


class Planner:
    """The plans for one conversion. Each method gives the best of every family, for its caller to compare."""

    def __init__(self, conversion: Conversion, loss: Loss, library: Library, freedom: Freedom) -> None:
        self.conversion = conversion
        self._loss = loss
        self._library = library
        self._layers = conversion.layers_by_name()
        self._builder = TableBuilder(conversion, loss, library, freedom)
        self._weights = quantized_weights(conversion)
        self._bans: set[Ban] = set()
        self._banned_exceptions: set[tuple[str, str | None]] = set()
        offered = [x for layer in conversion.layers for x in (*layer.candidates, *layer.formats)]
        self._global_keys = {each.key for each in offered if each.is_global}
        self._has_one_format = all(each.is_global or each.key == FLOAT for each in offered)

    def ban(self, bans: Iterable[Ban]) -> None:
        """Rules out a default that could not be written, or what did not do in a trial what it should."""
        self._bans.update(bans)
        self._forget_tables()

    def ban_exception(self, name: str, key: str | None) -> None:
        """One that cannot be written, though the default may give that key. None stands for any key."""
        self._banned_exceptions.add((name, key))

    def allow(self, freedom: Freedom) -> None:
        """What was banned stays so."""
        self._builder = TableBuilder(self.conversion, self._loss, self._library, freedom)
        self._forget_tables()

    def _forget_tables(self) -> None:
        for name in ("_plain_tables", "_tables", "global_plans"):
            vars(self).pop(name, None)

    @cached_property
    def _plain_tables(self) -> list[Table]:
        """Without exceptions for activations, whose estimates are the least sure."""
        builder = self._builder
        losses = {key: builder.default_loss(key) for key in builder.default_activation_keys()}
        allowed = sorted((key for key in losses if (None, key) not in self._bans), key=losses.__getitem__)
        promising = [key for key in allowed[:_ACTIVATION_DEFAULTS] if losses[key] < 1]
        keys = [key for key in allowed if key in (*promising, *_HIDDEN_BY_WEIGHTS)]
        return [builder.table(key, self._bans, mixes_activations=False) for key in (None, *keys)]

    @cached_property
    def _tables(self) -> list[Table]:
        """Each plain one, and after it the one that has all moves."""
        tables = []
        for plain in self._plain_tables:
            whole = self._builder.table(plain.activation_key, self._bans, mixes_activations=True)
            tables += [plain] if plain == whole else [plain, whole]
        return tables

    @cached_property
    def global_plans(self) -> list[Plan]:
        """Every change of the default alone."""
        plans = []
        for table in self._plain_tables:
            for key in (None, *_default_formats(table)):
                if rows := self._under(table, key):
                    plans.append(self._plan(table, key, rows, [row.moves[0] for row in rows], FLOAT_DB))
        return [plan for plan in plans if not plan.is_empty]

    def within_size(self, most_bytes: float, is_asked_to_spend: bool = False) -> list[Plan]:
        """The plans of least loss. Float is used freely only for a target, or with room to spend."""
        may_spend = is_asked_to_spend or most_bytes > free_bytes(self.conversion)
        rounds = 3 if may_spend or any(map(is_broken, self.conversion.layers)) else 1
        float_db = FLOAT_DB if may_spend else RELUCTANT_FLOAT_DB
        plans = [plan for plan in self.global_plans if plan.bytes <= most_bytes]
        reference = 1.0
        for table in self._tables:
            # A move is judged by its part in the loss that the others leave, which takes a round to know.
            if _is_plain(table):
                moves = solve_rows(table.rows, _least_loss(most_bytes, _LEAST_LOSS, float_db))
                reference = sum(move.loss for move in moves) if moves else 1.0
            else:
                reference = min(reference, _reference_for_a_dominant_move(table))
            for _ in range(1 if _is_plain(table) else rounds):
                found = self._shortest(table, _least_loss(most_bytes, reference, float_db), float_db)
                plans += found
                if not found or (reached := min(plan.loss for plan in found)) > 0.8 * reference:
                    break
                reference = reached
            if may_spend and not _is_plain(table):
                plans += self._past_a_costly_step(table, most_bytes, reference)
        if self.conversion.cross_terms:
            plans = self._with_cross_terms(QuadraticLoss(self.conversion.cross_terms), plans, most_bytes)
        return [plan for plan in dict.fromkeys(plans) if plan.bytes <= most_bytes and not plan.is_empty]

    def at_any_speed(self, most_bytes: float) -> list[Plan]:
        """The plans of least loss if speed had no price."""
        solved = ((table, self._real_moves(table, most_bytes, _LEAST_LOSS)) for table in self._tables)
        return [self._plan(table, None, table.rows, found[0], FLOAT_DB) for table, found in solved if found]

    def within_loss(self, most_loss: Callable[[Family], float]) -> list[Plan]:
        """The smallest plans. What a family may lose depends on how far its trials missed their estimates."""
        plans, present = list(self.global_plans), max(self.conversion.weight_bytes, 1)

        def item(move: Move) -> tuple[float, float]:
            return move.loss, SIZE_DB * move.bytes / present + penalty_db(move, FLOAT_DB)

        def cost_db(plan: Plan) -> float:
            """A few saved bytes are no reason to name many layers in place of a default."""
            names_db = min(_SHORTER_EDIT_DB, RULE_DB * len(plan.exceptions))
            return SIZE_DB * plan.bytes / present + plan.penalty_db + names_db

        for table in self._tables:
            capacity = most_loss((table.activation_key, not _is_plain(table)))
            found = self._shortest(table, Objective(item, capacity, 0.2, _SHORTER_EDIT_DB), FLOAT_DB)
            plans += sorted(found, key=cost_db)[:1]
        return [x for x in dict.fromkeys(plans) if x.loss <= most_loss(x.family) * 1.001 and not x.is_empty]

    def curve(self, points: int = 12) -> list[Plan]:
        """The least loss at sizes from the smallest plan's to the largest's that is worth its bytes."""
        plans = list(self.global_plans)
        for table in self._tables[:2]:
            for key in (None, *(_default_formats(table) if self._has_one_format else ())):
                plans += self._at_sizes(table, key, points)
        return front_of(plans)

    def _past_a_costly_step(self, table: Table, most_bytes: float, reference: float) -> list[Plan]:
        """Moves that remove most of the loss gain more dB than they seem to at `reference`."""

        def cost_db(moves: Sequence[Move]) -> float:
            return _DB_PER_PART * math.log(_loss_of(moves)) + sum(penalty_db(x, FLOAT_DB) for x in moves)

        solutions = (self._real_moves(table, most_bytes, reference * part) for part in _LOWER_REFERENCES)
        if not (best := min(filter(None, solutions), key=lambda each: cost_db(each[0]), default=None)):
            return []
        moves, size = best
        return self._shortest(table, _least_loss(size, _loss_of(moves), FLOAT_DB), FLOAT_DB)

    def _real_moves(self, table: Table, size: float, reference: float) -> tuple[list[Move], float] | None:
        """The best that leave enough weights quantized, and the size within which they are the best."""
        least = sum(min(move.bytes for move in row.moves) for row in table.rows)
        while moves := solve_rows(table.rows, _least_loss(size, reference, FLOAT_DB)):
            float_share = sum(move.float_weights for move in moves) / self._weights
            if float_share <= MOST_FLOAT_SHARE:
                return moves, size
            added = sum(move.bytes for move in moves) - least
            size = least + added * MOST_FLOAT_SHARE / float_share - 1
        return None

    def _at_sizes(self, table: Table, weight_key: str | None, points: int) -> Iterator[Plan]:
        if not (rows := self._under(table, weight_key)):
            return
        least, most = (sum(pick(x.bytes for x in row.moves) for row in rows) for pick in (min, max))
        for step in range(points):
            size = least * (most / max(least, 1)) ** (step / (points - 1))
            if moves := solve_rows(rows, _least_loss(size, 0.1, FLOAT_DB), core=0):
                yield self._plan(table, weight_key, rows, moves, FLOAT_DB)

    def _with_cross_terms(self, loss: QuadraticLoss, plans: list[Plan], most_bytes: float) -> list[Plan]:
        """Adds the plan whose errors cancel best, and gives every plan of formats alone its true loss."""
        table = self._tables[0]
        if start := solve_rows(table.rows, _least_loss(most_bytes, _LEAST_LOSS, FLOAT_DB)):
            moves = loss.best_moves(table.rows, start, most_bytes)
            for key in (None, *_commonest_formats(table.rows, moves)):
                rows = self._under(table, key)
                if rows and all(move in row.moves for row, move in zip(rows, moves, strict=True)):
                    # A model this small can afford a rule for each layer.
                    plan = self._plan(table, key, rows, moves, FLOAT_DB)
                    plans = [*plans, replace(plan, penalty_db=plan.penalty_db / 2)]

        def rescored(plan: Plan) -> Plan:
            followers = (
                x
                for x in self._builder.followers
                if plan.default and self._layers[x].candidate(plan.default[-1])
            )
            keys = dict.fromkeys(followers, plan.default) | dict(plan.exceptions)
            found = loss.of({name: each[-1] for name, each in keys.items()})
            return plan if found is None else replace(plan, loss=max(found, _LEAST_LOSS))

        return list(map(rescored, plans))

    def _shortest(self, table: Table, objective: Objective, float_db: float) -> list[Plan]:
        """Under the present default, and under the formats that the most layers would get."""
        if not (ideal := solve_rows(table.rows, objective)):
            return []
        plans = []
        formats = _default_formats(table) if self._has_one_format else _commonest_formats(table.rows, ideal)
        for key in (None, *formats):
            rows = self._under(table, key)
            if rows and (moves := Shortener(rows, objective).moves()) and _keeps_default(rows, moves):
                plans.append(self._plan(table, key, rows, moves, float_db))
        return plans

    def _under(self, table: Table, weight_key: str | None) -> Sequence[Row] | None:
        """The rows with that format as the default, and with the exceptions that can be written."""
        rows = self._with_default(table, weight_key)
        is_limited = self._global_keys or self._banned_exceptions
        return list(map(self._with_writable_exceptions, rows)) if rows and is_limited else rows

    def _with_writable_exceptions(self, row: Row) -> Row:
        exceptions = (
            move
            for move in row.moves[1:]
            if move.weight_key not in self._global_keys
            and self._banned_exceptions.isdisjoint(product(row.layers, (None, *move.keys)))
        )
        return replace(row, moves=(row.moves[0], *exceptions))

    def _with_default(self, table: Table, weight_key: str | None) -> Sequence[Row] | None:
        """None unless most layers can take that format."""
        if weight_key is None:
            return table.rows
        weighted = [x for name in self._builder.followers if (x := self._layers[name]).weight_qparams]
        takers = sum(layer.candidate(weight_key) is not None for layer in weighted)
        if (None, weight_key) in self._bans or 2 * takers < len(weighted):
            return None
        rows = []
        for row in table.rows:
            inherited = row.moves[0].activation_key
            is_offered = all(self._layers[name].candidate(weight_key) for name in row.layers)
            if not (row.follows_default and is_offered) or inherited == FLOAT:
                rows.append(row)
                continue
            by_format = {x.weight_key: x for x in row.moves if x.activation_key == inherited}
            if weight_key in by_format:
                first = by_format[weight_key]
            elif row.present_key in by_format.keys() - self._global_keys - {None}:
                # Such as an int8 embedding beside int4 layers, which has to be an exception.
                first, takers = by_format[row.present_key], takers - len(row.layers)
            else:
                return None
            # A move that names no format would now get the default's.
            others = (x for x in row.moves[1:] if x is not first and (x.weight_key or x.sets_weight))
            rows.append(replace(row, moves=(first, *others)))
        return rows if 2 * takers >= len(weighted) else None

    def _plan(
        self,
        table: Table,
        weight_key: str | None,
        rows: Sequence[Row],
        moves: Sequence[Move],
        float_db: float,
    ) -> Plan:
        default = tuple(key for key in (table.activation_key, weight_key) if key)
        moves = self._builder.without_idle_moves(rows, moves)
        chosen: dict[str, Move] = {}
        rules = set()
        for row, move in zip(rows, moves, strict=True):
            refuses = move.activation_key == FLOAT or move.weight_key not in (None, weight_key)
            if move is not row.moves[0] or refuses:
                chosen |= {name: move for name in row.layers if self._layers[name].quantized}
                rules.add((row.pattern, move.keys))
        exceptions = {name: self._beyond(default, name, move.keys) for name, move in chosen.items()}
        for name, key in (reader for move in moves for reader in move.readers):
            if exceptions.get(name) != (FLOAT,):
                own = chosen[name].weight_key if name in chosen and key != FLOAT else None
                exceptions[name] = self._beyond(default, name, (key, own) if own else (key,))
        followers = self._builder.followers
        if all(name in exceptions and self._replaces_the_default(exceptions[name]) for name in followers):
            default = ()
        moves = self._builder.without_repeated_readers(rows, moves)
        penalties_db = sum(penalty_db(move, float_db) for move in moves)
        changes_activations = any(move.changes_activations for move in moves)
        # However little of float's price is left to pay, the edit is longer by such an exception.
        penalties_db = max(penalties_db, ACTIVATION_DB * changes_activations)
        penalties_db += ACTIVATION_DB * bool(table.activation_key)
        return Plan(
            default,
            exceptions,
            _loss_of(moves),
            sum(move.bytes for move in moves),
            sum(move.float_weights for move in moves) / self._weights,
            penalties_db + RULE_DB * (len(rules) + len(default) / 2),
            (table.activation_key, changes_activations),
        )

    def _replaces_the_default(self, keys: Keys) -> bool:
        return keys == (FLOAT,) or self._library.is_whole_config(keys[-1])

    def _beyond(self, default: Keys, name: str, keys: Keys) -> Keys:
        """Without the keys that the layer gets from the default anyway."""
        inherited = default if name in self._builder.followers else ()
        return tuple(key for key in keys if key not in inherited) or keys


def front_of(plans: Iterable[Plan]) -> list[Plan]:
    """By size, those that lose clearly less than every smaller one."""
    front: list[Plan] = []
    for plan in sorted(plans, key=lambda each: (each.bytes, each.loss)):
        if plan.float_share <= MOST_FLOAT_SHARE and (not front or plan.loss < 0.95 * front[-1].loss):
            front.append(plan)
    return front


def _loss_of(moves: Iterable[Move]) -> float:
    return max(sum(move.loss for move in moves), _LEAST_LOSS)


def _least_loss(most_bytes: float, reference: float, float_db: float) -> Objective:
    """Near `reference`, a loss in dB is linear in the moves' losses."""
    scale = _DB_PER_PART / max(reference, _LEAST_LOSS)
    return Objective(lambda x: (x.bytes, scale * x.loss + penalty_db(x, float_db)), most_bytes, 0.05, 0.1)


def _reference_for_a_dominant_move(table: Table) -> float:
    """The one at which a move that removes most of the loss counts for all the dB that it gains."""
    whole = sum(row.moves[0].loss for row in table.rows)
    removed = max(row.moves[0].loss - move.loss for row in table.rows for move in row.moves)
    if removed <= _DOMINANT * whole:
        return math.inf
    return removed / math.log(whole / max(whole - removed, _LEAST_LOSS))


def _default_formats(table: Table) -> list[str]:
    moves = (move for row in table.rows if row.follows_default for move in row.moves)
    return sorted({move.weight_key for move in moves if move.weight_key})


def _commonest_formats(rows: Sequence[Row], moves: Sequence[Move]) -> list[str]:
    keys = (move.weight_key for row, move in zip(rows, moves, strict=True) if row.follows_default)
    return [key for key, _ in Counter(filter(None, keys)).most_common(2)]


def _keeps_default(rows: Sequence[Row], moves: Sequence[Move]) -> bool:
    """A default for activations that most layers refuse is a long way to say what another table says."""
    pairs = [
        (row.moves[0], move) for row, move in zip(rows, moves, strict=True) if row.moves[0].activation_key
    ]
    # float16 is a kind of dynamic quantization, and no other table has it beside that default.
    keepers = sum(move.activation_key in (first.activation_key, FLOAT16) for first, move in pairs)
    return 2 * keepers >= len(pairs)


def _is_plain(table: Table) -> bool:
    return not any(move.changes_activations for move in _exceptions(table))


def _exceptions(table: Table) -> Iterator[Move]:
    return (move for row in table.rows for move in row.moves[1:])
