"""The swaps that the shadows suggest. They only choose what to try."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from qdqlint.fixes.lookup import layers_of
from qdqlint.fixes.plan import Plan
from qdqlint.report import Candidate, Conversion, Layer, Location, QParams
from qdqlint.report.figures import noise_ratio, sqnr_db
from qdqlint.report.layer import CUSTOM, FLOAT

HELPS_DB = 0.2
_CLEARLY_DB = 3.0
_BEST = 3
_MATTERS = 0.2
_DYNAMIC_COST = 0.1
"""Choosing scales at run time, as a part of what the layer would cost in float."""


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    gain: float
    """The estimated part of the output error that goes away."""
    added_bytes: int
    float_macs: float
    """The compute that leaves integer arithmetic."""

    def estimate_db(self, run: Conversion) -> float | None:
        before = run.output.sqnr_db
        return None if before is None else sqnr_db(1, noise_ratio(before) * max(1 - self.gain, 1e-6))


def ranked_candidates(layer: Layer) -> list[Candidate]:
    """Best first, and float last. Where the weight does the harm, one that keeps the activations leads."""
    now_db = layer.local_sqnr_db or layer.weight_sqnr_db or 0.0

    def rank(candidate: Candidate) -> tuple[bool, float, bool, float]:
        mends_the_weight = (
            not candidate.changes_activations and candidate.local_sqnr_db > now_db + _CLEARLY_DB
        )
        leads = mends_the_weight and not _suffers_in_activations(layer)
        figure = candidate.local_sqnr_db if candidate.output_sqnr_db is None else candidate.output_sqnr_db
        return candidate.key == FLOAT, candidate.loss or 0.0, not leads, -figure

    return sorted(layer.candidates, key=rank)


def _is_outdone(layer: Layer, candidate: Candidate) -> bool:
    """Fewer bits for the weight are no way to more accuracy, where the same swap exists without them."""
    alike = (
        each for each in layer.candidates if each.activation == candidate.activation and each.key != FLOAT
    )
    shrinks = candidate.weight_bytes < layer.weight_bytes
    return shrinks and any(each.local_sqnr_db > candidate.local_sqnr_db for each in alike)


def _ends_static_activations(candidate: Candidate) -> bool:
    return candidate.changes_activations and (candidate.activation is None or candidate.activation.dynamic)


def _suffers_in_activations(layer: Layer) -> bool:
    weight = sum(each.impact_share for each in layer.evidence if each.role == "weight")
    return bool(layer.wipes) or weight < 1 - _MATTERS


class Proposer:
    def __init__(self, run: Conversion, index: int) -> None:
        self._run = run
        self._index = index
        self._layers = layers_of(run)
        # These two are the same for many layers, and take a pass over many.
        self.everywhere = cache(self._everywhere)
        self._merged = cache(self._for_siblings)

    @cached_property
    def _siblings(self) -> dict[tuple[Location | None, str], list[Layer]]:
        found = defaultdict(list)
        for layer in self._run.layers:
            found[layer.definition, layer.op].append(layer)
        return found

    def for_layer(self, layer: Layer) -> list[Proposal]:
        """The layer's best swaps and float, then the best one for its whole line and for the whole model."""
        if layer.left_in_float and (default := layer.candidate("default")):
            return [self.swap(layer, default)]
        useful = [each for each in ranked_candidates(layer) if layer.wipes or self._is_promising(layer, each)]
        best = [each for each in useful if each.key != FLOAT and not _is_outdone(layer, each)]
        always = [each for each in useful if each.key in (FLOAT, "dynamic") or each.key.startswith(CUSTOM)]
        chosen = best[:_BEST] + [each for each in always if each not in best[:_BEST]]
        proposals = [self.swap(layer, each) for each in chosen]

        if chosen and not layer.library_definition and len(self._siblings[layer.definition, layer.op]) > 1:
            proposals.append(self._merged(layer.definition, layer.op, chosen[0].key))
        proposals += filter(
            None, (self.everywhere(each.key) for each in best[:1] if self._follows_global(layer))
        )
        return [proposal for proposal in proposals if proposal.plan.layers or proposal.plan.everywhere]

    def swap(self, layer: Layer, candidate: Candidate) -> Proposal:
        """A tensor stays quantized while any layer at either end asks for it, so its readers change too."""
        members = {layer.fqn: candidate} if layer.quantized or candidate.key == "default" else {}
        if candidate.changes_activations and _suffers_in_activations(layer):
            keeps_static = candidate.activation is not None and not candidate.activation.dynamic
            for reader in map(self._layers.__getitem__, layer.readers):
                choices = [candidate.key] if keeps_static else [candidate.key, FLOAT]
                if found := next(filter(None, map(reader.candidate, choices)), None):
                    members[reader.fqn] = found
        return self._costed(
            Plan(self._index, {name: (each.key,) for name, each in members.items()}),
            members,
            self._gain(layer, candidate),
        )

    def moves(self) -> Iterator[Proposal]:
        """Everything that promises a gain, for a search."""
        for layer in self._run.layers:
            for candidate in layer.candidates:
                is_worth_trying = self._gain(layer, candidate) > 0 and not _is_outdone(layer, candidate)
                if is_worth_trying and (proposal := self.swap(layer, candidate)).plan.layers:
                    yield proposal
            # The reader of a tensor that no quantized layer makes can spare it without going float.
            readers = [self._layers[name] for name in layer.readers]
            if (
                readers
                and all(reader.candidate("dynamic") for reader in readers)
                and (plain := layer.candidate(FLOAT))
            ):
                members = {reader.fqn: found for reader in readers if (found := reader.candidate("dynamic"))}
                members |= {layer.fqn: plain} if layer.quantized else {}
                plan = Plan(self._index, {name: (each.key,) for name, each in members.items()})
                yield self._costed(plan, members, self._gain(layer, plain) / 2)
        keys = dict.fromkeys(candidate.key for layer in self._run.layers for candidate in layer.candidates)
        yield from filter(None, map(self.everywhere, keys))

    def _everywhere(self, key: str) -> Proposal | None:
        layers = [layer for layer in self._run.layers if self._follows_global(layer) and layer.candidate(key)]
        if key in (FLOAT, "default") or len(layers) < 2:
            return None
        members = {layer.fqn: found for layer in layers if (found := layer.candidate(key))}
        gain = sum(self._gain(self._layers[name], each) for name, each in members.items())
        if all(map(_ends_static_activations, members.values())):
            gain += sum(each.impact or 0.0 for each in self._left_in_float_by(members))
        return self._costed(Plan(self._index, everywhere=(key,)), members, gain)

    def _left_in_float_by(self, members: dict[str, Candidate]) -> list[Layer]:
        """Without static activations an add goes to float, and so does what a float op makes for a linear."""

        def changes(layer: Layer) -> bool:
            return layer.fqn in members or (self._follows_global(layer) and not layer.weight_qparams)

        def is_spared(layer: Layer) -> bool:
            if layer.quantized:
                return changes(layer)
            return bool(layer.readers) and all(changes(self._layers[name]) for name in layer.readers)

        return [layer for layer in self._run.layers if layer.fqn not in members and is_spared(layer)]

    def _for_siblings(self, definition: Location | None, op: str, key: str) -> Proposal:
        layers = self._siblings[definition, op]
        parts = [self.swap(layer, found) for layer in layers if (found := layer.candidate(key))]
        plan = Plan(self._index, {name: keys for part in parts for name, keys in part.plan.layers.items()})
        members = {
            name: found
            for name, keys in plan.layers.items()
            if (found := self._layers[name].candidate(keys[0]))
        }
        return self._costed(plan, members, sum(part.gain for part in parts))

    def _costed(self, plan: Plan, members: dict[str, Candidate], gain: float) -> Proposal:
        pairs = [(self._layers[name], candidate) for name, candidate in members.items()]
        added = sum(candidate.weight_bytes - layer.weight_bytes for layer, candidate in pairs)
        return Proposal(
            plan, min(gain, 1.0), added, sum(layer.macs * _slowdown(layer, each) for layer, each in pairs)
        )

    def _gain(self, layer: Layer, candidate: Candidate) -> float:
        before, after = self._run.output.sqnr_db, candidate.output_sqnr_db
        if candidate.key == FLOAT and layer.impact is not None:
            return layer.impact
        return 0.0 if before is None or after is None else 1 - noise_ratio(after - before)

    def _is_promising(self, layer: Layer, candidate: Candidate) -> bool:
        if candidate.output_sqnr_db is None and layer.impact is None:
            return (
                candidate.local_sqnr_db > (layer.local_sqnr_db or layer.weight_sqnr_db or 0.0) + _CLEARLY_DB
            )
        return self._gain(layer, candidate) >= 1 - noise_ratio(HELPS_DB)

    def _follows_global(self, layer: Layer) -> bool:
        rule = None if layer.override is None else self._run.overrides[layer.override]
        return layer.quantized and rule is not None and rule.scope == "global" and len(rule.covered) > 1


def float_part(inputs: Sequence[QParams]) -> float:
    """What a layer with such inputs computes in float."""
    return _DYNAMIC_COST * inputs[0].dynamic if inputs else 1.0


def _slowdown(layer: Layer, candidate: Candidate) -> float:
    if not candidate.changes_activations:
        return 0.0
    return float_part([candidate.activation] if candidate.activation else []) - float_part(
        layer.input_qparams
    )
