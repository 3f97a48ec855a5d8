"""Chooses the fixes to try, from what the shadows measured. Only a trial tells what a fix really does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from qdqlint.planner.table import suffers_in_activations
from qdqlint.report import Candidate, Conversion, Layer, Location, figures
from qdqlint.report.figures import noise_ratio
from qdqlint.report.layer import CUSTOM, FLOAT
from qdqlint.report.output import Loss
from qdqlint.report.shares import impact_shares
from qdqlint.rules.fix_types import Fix, SetConfig

HELPS_DB = 0.2
WORTH_SHOWING_DB = 1.0
CLEARLY_DB = 3.0
_BEST = 3


@dataclass(frozen=True, eq=False)
class EstimatedEffect:
    """A fix, with what the shadows expect it to gain and to cost."""

    fix: SetConfig
    gain: float
    """The estimated part of the loss that goes away."""
    added_bytes: int
    penalty_db: float = 0.0
    """What the planner charges for its slowdown and its length."""

    @property
    def remaining(self) -> float:
        return max(1 - self.gain, 1e-6)

    @property
    def gain_db(self) -> float:
        return figures.sqnr_db(1, self.remaining)

    def sqnr_db(self, conversion: Conversion) -> float | None:
        """For a gain in squared error."""
        before = conversion.output.sqnr_db
        return None if before is None else figures.sqnr_db(1, noise_ratio(before) * self.remaining)


@dataclass(frozen=True)
class ModelFixes:
    """The planner's fixes for one conversion, best first. A later one replaces one that falls through."""

    same_size: tuple[EstimatedEffect, ...] = ()
    """Of the plans that `qdqlint fix` tries without a goal."""
    step_up: tuple[EstimatedEffect, ...] = ()
    """Changes of the default alone that cost size, where the others leave the model poor."""
    repaired: Mapping[Fix, tuple[EstimatedEffect, float]] = field(default_factory=dict)
    """For each of `same_size` and for no change: the same with repairs, and the dB that they add."""


def helps(fix: SetConfig, layer: Layer, conversion: Conversion) -> bool:
    """Whether the fix is estimated to remove a good part of this layer's error."""
    follows = layer.override in conversion.defaults()
    keys = (*fix.everywhere * follows, *fix.layers.get(layer.fqn, ()))
    ratios = (each.ratios.of(conversion.output.loss) for each in filter(None, map(layer.candidate, keys)))
    return FLOAT in keys or any(x is not None and x < noise_ratio(WORTH_SHOWING_DB) for x in ratios)


def ranked_candidates(layer: Layer) -> list[Candidate]:
    """Best first, and float last. Where the weight does the harm, one that keeps the activations leads."""

    def rank(candidate: Candidate) -> tuple[bool, float, bool, float]:
        mends_the_weight = not candidate.changes_activations and _is_clearly_better(layer, candidate)
        leads = mends_the_weight and not suffers_in_activations(layer)
        figure = candidate.local_sqnr_db if candidate.output_sqnr_db is None else candidate.output_sqnr_db
        if candidate.output_kl is not None:
            figure = figures.sqnr_db(1, candidate.output_kl)
        return candidate.key == FLOAT, candidate.loss or 0.0, not leads, -figure

    return sorted(layer.candidates, key=rank)


def _is_clearly_better(layer: Layer, candidate: Candidate) -> bool:
    return candidate.local_sqnr_db > (layer.local_sqnr_db or layer.weight_sqnr_db or 0.0) + CLEARLY_DB


def _is_static(candidate: Candidate) -> bool:
    return candidate.activation is not None and not candidate.activation.dynamic


def _only_moves_the_range(layer: Layer, candidate: Candidate) -> bool:
    """With as many steps for the same values, the small ones are lost just as before."""
    is_wide = candidate.activation is not None and candidate.activation.dtype == "int16"
    return _is_static(candidate) and not is_wide and not _is_clearly_better(layer, candidate)


def _is_outdone(layer: Layer, candidate: Candidate) -> bool:
    """Fewer bits for the weight are no way to more accuracy, where the same swap exists without them."""
    others = (each for each in layer.candidates if each.key != FLOAT)
    alike = (each for each in others if each.activation == candidate.activation)
    shrinks = candidate.weight_bytes < layer.weight_bytes
    return shrinks and any(each.local_sqnr_db > candidate.local_sqnr_db for each in alike)


class Estimator:
    """Makes fixes of one conversion's candidates. A swap is a fix that gives layers one of them.

    Gains are parts of `loss`, which by default is the one that the model is judged by.
    """

    def __init__(self, conversion: Conversion, index: int, loss: Loss | None = None) -> None:
        self._loss = loss or conversion.output.loss
        shares = impact_shares(conversion.layers, conversion.output, self._loss)
        self._shares = {layer.fqn: share for layer, share in zip(conversion.layers, shares, strict=True)}
        self._conversion = conversion
        self._index = index
        self._layers = conversion.layers_by_name()
        self._positions = {layer.fqn: position for position, layer in enumerate(conversion.layers)}
        self._for_name = cache(self._estimates_for)
        # This is the same for many layers, and takes a pass over many.
        self._merged = cache(self._for_siblings)

    @cached_property
    def _siblings(self) -> dict[tuple[Location | None, str], list[Layer]]:
        found = defaultdict(list)
        for layer in self._conversion.layers:
            found[layer.definition, layer.op].append(layer)
        return found

    @cached_property
    def _by_name_in_config(self) -> dict[tuple[Location | None, str], list[Layer]]:
        found = defaultdict(list)
        for layer in self._conversion.layers:
            found[self._conversion.name_in_config(layer)].append(layer)
        return found

    def for_layer(self, layer: Layer) -> list[EstimatedEffect]:
        """The layer's best swaps and float, then the best one for its whole line."""
        return self._for_name(layer.fqn)

    def _estimates_for(self, name: str) -> list[EstimatedEffect]:
        layer = self._layers[name]
        if layer.left_in_float and (default := layer.candidate("default")):
            if default.parameters:  # Such as the experts of every block.
                return [self._merged(layer.definition, layer.op, default.key)]
            return [self.swap(layer, default)]
        own = (each for each in ranked_candidates(layer) if not each.is_global)
        useful = [each for each in own if self._is_promising(layer, each)]
        best = [each for each in useful if each.key != FLOAT and not _is_outdone(layer, each)]
        always = [each for each in useful if each.key in (FLOAT, "dynamic") or each.key.startswith(CUSTOM)]
        chosen = best[:_BEST] + [each for each in always if each not in best[:_BEST]]
        estimates = [self.swap(layer, each) for each in chosen]

        if chosen and not layer.library_definition and len(self._siblings[layer.definition, layer.op]) > 1:
            estimates.append(self._merged(layer.definition, layer.op, chosen[0].key))
        return [each for each in estimates if each.fix.layers]

    def swap(self, layer: Layer, candidate: Candidate) -> EstimatedEffect:
        """A tensor stays quantized while any layer at either end asks for it, so its readers change too."""
        members = {layer.fqn: candidate} if layer.quantized or candidate.key == "default" else {}
        sharers, gains = layer.sharers, {layer.fqn: self._gain(layer, candidate)}
        is_shared = bool(sharers) and not layer.has_wrong_kernel
        if candidate.changes_activations and (suffers_in_activations(layer) or is_shared):
            for reader in map(self._layers.__getitem__, layer.readers):
                choices = [candidate.key] if _is_static(candidate) else [candidate.key, FLOAT]
                if found := next(filter(None, map(reader.candidate, choices)), None):
                    members[reader.fqn] = found
        members |= (self._float_readers(layer) or {}) if candidate.key == FLOAT else {}
        # One of the layers that share an observer decides on it, so it changes only if they all do.
        for sharer in map(self._layers.__getitem__, sharers if _is_static(candidate) else ()):
            if found := sharer.candidate(candidate.key):
                members |= {sharer.fqn: found} if sharer.quantized else {}
                gains[sharer.fqn] = self._gain(sharer, found)
        for other in self._by_name_in_config[self._conversion.name_in_config(layer)]:
            if other.fqn != layer.fqn and (found := other.candidate(candidate.key)):
                members[other.fqn] = found
                gains[other.fqn] = self._gain(other, found)
        return self._costed(members, sum(gains.values()))

    def _float_readers(self, layer: Layer) -> dict[str, Candidate] | None:
        """Those that go to float with an eager layer. None if its output is still rounded for them."""
        names = layer.kernel_readers
        if names is None or (names and (layer.has_wrong_kernel or not suffers_in_activations(layer))):
            return None
        readers = {name: found for name in names if (found := self._layers[name].candidate(FLOAT))}
        return readers if len(readers) == len(names) else None

    def _for_siblings(self, definition: Location | None, op: str, key: str) -> EstimatedEffect:
        layers = self._siblings[definition, op]
        named = {self._conversion.name_in_config(layer): layer for layer in layers}.values()
        parts = [self.swap(layer, found) for layer in named if (found := layer.candidate(key))]
        keys = {name: keys[0] for part in parts for name, keys in part.fix.layers.items()}
        members = {name: found for name in keys if (found := self._layers[name].candidate(keys[name]))}
        return self._costed(members, sum(part.gain for part in parts))

    def _costed(self, members: dict[str, Candidate], gain: float) -> EstimatedEffect:
        """`members` are the layers that change, with what each gets."""
        layers = {name: (each.key,) for name, each in members.items()}
        pairs = [(self._layers[name], candidate) for name, candidate in members.items()]
        added = sum(candidate.weight_bytes - layer.weight_bytes for layer, candidate in pairs)
        fix = SetConfig(self._index, layers, positions=self._positions)
        return EstimatedEffect(fix, min(gain, 1.0), added)

    def _gain(self, layer: Layer, candidate: Candidate) -> float:
        if candidate.key == FLOAT and (share := self._shares[layer.fqn]) is not None:
            is_between_stubs = not (candidate.changes_activations or layer.has_wrong_kernel)
            stays_rounded = is_between_stubs and self._float_readers(layer) is None
            return share * (1 - layer.impact_share_of("output") * stays_rounded)
        output = self._conversion.output
        if self._loss == "kl":
            now, then = output.kl_divergence, candidate.output_kl
            return 1 - then / now if now and then is not None else 0.0
        before, after = output.sqnr_db, candidate.output_sqnr_db
        return 0.0 if before is None or after is None else 1 - noise_ratio(after - before)

    def _is_promising(self, layer: Layer, candidate: Candidate) -> bool:
        if layer.wipes:  # No estimate of the whole output sees that, so only a trial can tell.
            return not _only_moves_the_range(layer, candidate)
        if candidate.output_sqnr_db is None and layer.impact is None:
            return _is_clearly_better(layer, candidate)
        gain = self.swap(layer, candidate).gain if layer.sharers else self._gain(layer, candidate)
        return gain >= 1 - noise_ratio(HELPS_DB)
