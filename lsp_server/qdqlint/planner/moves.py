"""What can be done to one layer, and what that is estimated to lose and to cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from qdqlint.report import Candidate, Conversion, Layer, QParams
from qdqlint.report.backend_limits import xnnpack_limit
from qdqlint.report.candidate import Keys
from qdqlint.report.figures import noise_ratio
from qdqlint.report.layer import CUSTOM, FLOAT, FLOAT16, REDUCE_RANGE
from qdqlint.report.output import Loss

_WIDE_INTEGER_COST = 0.1
"""Dynamic or 16-bit activations, as a part of what the layer would cost in float."""
_LEAST_OF_A_COMBINATION = 0.25
"""Two estimated gains may add up to more than there is. This part of the better one's rest stays."""
_BESIDE_FLOAT16 = 1.25
"""What a layer in float counts as, where float16 would do about the same in half the bytes."""
_PAID_BY_BYTES = 0.9
"""The most of float's price that a larger size settles. The rest keeps needless layers out of an edit."""


@dataclass(frozen=True, slots=True)
class Move:
    """One config for a layer, or for several that share a format. With no key it stays as it is."""

    activation_key: str | None
    """Or that of a whole config, such as float."""
    weight_key: str | None
    loss: float
    """As a part of the whole model's present loss."""
    bytes: int
    slowdown: float = 0.0
    """The part of the model's compute that leaves plain integer arithmetic, as far as it has a price."""
    float_weights: int = 0
    """The quantized weights that it returns to float."""
    floats: float = 0
    """The layers that it returns to float, with or without a weight, each by its part of the usual price."""
    changes_activations: bool = False
    """Whether it does so against the default."""
    sets_weight: bool = False
    """Whether its activation key settles the weight's format too."""
    readers: tuple[tuple[str, str], ...] = ()
    """The layers that have to change with it, each with its key."""

    @property
    def keys(self) -> Keys:
        return tuple(key for key in (self.activation_key, self.weight_key) if key)

    def beside(self, other: Move) -> Move:
        """The sum of the two, under this one's keys."""
        return Move(
            self.activation_key,
            self.weight_key,
            self.loss + other.loss,
            self.bytes + other.bytes,
            self.slowdown + other.slowdown,
            self.float_weights + other.float_weights,
            self.floats + other.floats,
            self.changes_activations or other.changes_activations,
            self.sets_weight,
            self.readers + other.readers,
        )

    def less(self, part: Move) -> Move:
        """Without the loss and the costs of a move that was put `beside` this one."""
        return replace(
            self,
            loss=self.loss - part.loss,
            bytes=self.bytes - part.bytes,
            slowdown=max(0.0, self.slowdown - part.slowdown),
            float_weights=self.float_weights - part.float_weights,
            floats=max(0, self.floats - part.floats),
        )


@dataclass(frozen=True)
class Library:
    """What the planner has to know of the user's library and backend."""

    is_whole_config: Callable[[str], bool]
    """Whether a candidate replaces a layer's config, so that it cannot be combined with another."""
    is_for_xnnpack: bool = False
    spares_unfit_layers: bool = True
    """Whether a layer that cannot take a whole config keeps its own, when that becomes the default."""


@dataclass(frozen=True)
class Freedom:
    """What the user's goal lets a plan do."""

    may_shrink: bool = False
    """Whether a layer with 8-bit weights may get fewer."""
    may_slow: bool = True
    """Whether a layer may go to float, or get dynamic or wider activations."""
    may_saturate: bool = False
    """Whether a kernel that can saturate may get fuller weights. Only a trial shows what that costs."""
    has_bytes_to_spend: bool = False
    """Whether the goal is the best model of a larger size, which past 8 bits only float can give."""

    def allows(self, layer: Layer, candidate: Candidate) -> bool:
        now, then = layer.weight_qparams, candidate.weight
        if now and then and now.bits >= 8 > then.bits and not self.may_shrink:
            return False
        inputs = [candidate.activation] if candidate.activation else []
        is_slower = candidate.changes_activations and float_part(inputs) > float_part(layer.input_qparams)
        return self.may_slow or not (is_slower or candidate.key == FLOAT or (now and is_float(then)))


def float_part(inputs: Sequence[QParams]) -> float:
    """What a layer with such inputs computes in float, or as slowly."""
    if not inputs:
        return 1.0
    return _WIDE_INTEGER_COST * (inputs[0].dynamic or inputs[0].dtype == "int16")


def ends_static_activations(candidate: Candidate) -> bool:
    return candidate.changes_activations and (candidate.activation is None or candidate.activation.dynamic)


def is_float(weight: QParams | None) -> bool:
    return weight is None or weight.dtype in ("float16", "bfloat16", "float32")


def format_of(weight: QParams | None) -> tuple[object, ...]:
    return (weight.label, weight.bits, weight.symmetric is False) if weight else ()


@dataclass
class Share:
    """A layer's part in the model's loss, and what the planner knows of the loss in its input."""

    own: float
    inherited: float = 0.0
    """The part of `own` which lies in its input, though another layer is blamed for it."""
    upstream: float = 0.0
    """The loss in its input that is a part of other layers' shares."""


class Totals(NamedTuple):
    """Of a whole model."""

    macs: int
    quantized_weights: int


class LayerMoves:
    """The moves of one layer."""

    def __init__(
        self, layer: Layer, share: Share, totals: Totals, loss: Loss, library: Library, freedom: Freedom
    ) -> None:
        self.layer = layer
        self.share = share.own
        self._inherited, self._upstream = share.inherited, share.upstream
        self._macs = layer.macs / totals.macs
        self._weights = weight_count(layer) / totals.quantized_weights
        self._loss = loss
        self._library = library
        self._freedom = freedom
        offered = (*layer.formats, *layer.candidates)
        allowed = (each for each in offered if each.key != "default" and freedom.allows(layer, each))
        # A global candidate leaves no choice of activations, and so is chosen like a format for the weight.
        self.candidates = {
            x.key: replace(x, changes_activations=False) if x.is_global else x for x in allowed
        }
        self.present = Move(None, None, share.own, layer.weight_bytes)

    @cached_property
    def weight_keys(self) -> list[str]:
        """Those of the candidates that only choose a format for the weight."""
        formats = {each.key for each in self.layer.formats}
        return [
            key
            for key, each in self.candidates.items()
            if not each.changes_activations and not is_float(each.weight)
            if key in formats or self._sets_weight(each)
        ]

    @cached_property
    def activation_keys(self) -> list[str]:
        """All the others, with float among them."""
        return [key for key in self.candidates if key not in self.weight_keys]

    @cached_property
    def present_key(self) -> str | None:
        """The key that names the present format, by which the layer can keep it under a new default."""
        now = format_of(self.layer.weight_qparams)
        return next((key for key in self.weight_keys if format_of(self.candidates[key].weight) == now), None)

    def combines(self, key: str) -> bool:
        """Whether a format for the weight can be laid over this candidate."""
        candidate = self.candidates[key]
        is_whole = key == FLOAT or key.startswith(CUSTOM) or self._library.is_whole_config(key)
        return not is_whole and not self._sets_weight(candidate)

    def move(self, activation_key: str | None, weight_key: str | None = None) -> Move | None:
        """None if it was not estimated, or is off the backend's fast path."""
        keys = tuple(key for key in (activation_key, weight_key) if key)
        if not keys or keys == (self.present_key,):
            return Move(None, weight_key, self.share, self.layer.weight_bytes)
        layer, first, last = self.layer, self.candidates[keys[0]], self.candidates[keys[-1]]
        inputs = layer.input_qparams
        if first.changes_activations:
            inputs = (first.activation,) if first.activation else ()
        goes_float = first.key == FLOAT or bool(layer.weight_qparams and is_float(last.weight))
        if self._library.is_for_xnnpack and xnnpack_limit(layer.op, last.weight, inputs):
            return None
        if weight_key and self._can_saturate_under(first) and not self._freedom.may_saturate:
            return None
        if (ratio := self._ratio(keys)) is None:
            return None
        could_be_float16 = first.key == FLOAT and FLOAT16 in self.candidates
        kept = 0.0 if first.changes_activations else self._inherited
        loss = kept + (self.share - kept) * ratio + self.loss_in_input(first.key)
        if self.is_an_observer(first.key):
            # Its ratio may come from an input whose error is another layer's, so the weight's has to stay.
            by_format = 1 - (self._ratio(keys[1:]) or 0.0) if keys[1:] else 0.0
            loss = max(loss, (self.share - self._inherited) * (layer.impact_share_of("weight") - by_format))
        price = self._float_price if goes_float else 1.0
        return Move(
            activation_key,
            weight_key,
            loss,
            last.weight_bytes if layer.weight_qparams else layer.weight_bytes,
            price * self._macs * max(0.0, float_part(inputs) - float_part(layer.input_qparams)),
            weight_count(layer) * goes_float,
            price * (goes_float and layer.quantized) * (_BESIDE_FLOAT16 if could_be_float16 else 1),
            activation_key is not None,
            activation_key is not None and not self.combines(activation_key),
        )

    def loss_in_input(self, key: str) -> float:
        """A dynamic layer rounds its input itself, which brings back a part of the loss upstream."""
        if not ends_static_activations(self.candidates[key]):
            return 0.0
        return self._upstream * min(1.0, self.candidates[key].ratios.of(self._loss) or 0.0)

    def weight_moves(self, activation_key: str | None) -> Iterator[Move]:
        return filter(None, (self.move(activation_key, key) for key in self.weight_keys))

    def is_an_observer(self, key: str) -> bool:
        """Whether this candidate only gives static activations other ranges."""
        candidate = self.candidates[key]
        is_static = candidate.changes_activations and not ends_static_activations(candidate)
        return is_static and key != REDUCE_RANGE and not self._sets_weight(candidate)

    @cached_property
    def _float_price(self) -> float:
        """A size limit bounds the compute in float too, except in a layer with much of it for few weights."""
        weight = self.layer.weight_qparams
        if not (self._freedom.has_bytes_to_spend and weight and weight.bits >= 8 and self._weights):
            return 1.0
        return 1 - _PAID_BY_BYTES * self._weights / max(self._weights, self._macs)

    def _can_saturate_under(self, candidate: Candidate) -> bool:
        has_eight_bits = candidate.key != REDUCE_RANGE and not ends_static_activations(candidate)
        return has_eight_bits and REDUCE_RANGE in self.candidates

    def _sets_weight(self, candidate: Candidate) -> bool:
        return candidate.key.startswith(CUSTOM) or (
            format_of(candidate.weight) != format_of(self.layer.weight_qparams)
        )

    def _ratio(self, keys: Keys) -> float | None:
        ratios = [
            1.0 if key == self.present_key else self.candidates[key].ratios.of(self._loss) for key in keys
        ]
        known = [ratio for ratio in ratios if ratio is not None]
        if len(known) < len(ratios):
            return 0.0 if keys == (FLOAT,) else None if self.share else 1.0
        return max(sum(known) - len(known) + 1, min(known) * _LEAST_OF_A_COMBINATION)


def weight_count(layer: Layer) -> int:
    """From its size, where the weight was not measured."""
    weight = layer.weight_qparams
    return layer.weight_count or layer.weight_bytes * 8 // weight.bits if weight else 0


def quantized_weights(conversion: Conversion) -> int:
    """How many a plan could return to float. Those in float16 count only in a model that has no others."""
    narrow = (layer for layer in conversion.layers if not is_float(layer.weight_qparams))
    return sum(map(weight_count, narrow)) or sum(map(weight_count, conversion.layers)) or 1


def layer_moves(
    conversion: Conversion, loss: Loss, library: Library, freedom: Freedom
) -> dict[str, LayerMoves]:
    """Where impact was not measured, local error stands in for it."""
    layers = conversion.layers
    losses = [layer.planning_losses.of(loss) or 0.0 for layer in layers]
    if not any(losses):
        losses = [0.0 if each.local_sqnr_db is None else noise_ratio(each.local_sqnr_db) for each in layers]
    if any(layer.non_finite for layer in layers):
        losses = [float(layer.non_finite is not None) for layer in layers]
    whole = sum(losses) or 1.0
    totals = Totals(sum(layer.macs for layer in layers) or 1, quantized_weights(conversion))
    by_name = conversion.layers_by_name()
    shares = {layer.fqn: Share(part / whole) for layer, part in zip(layers, losses, strict=True)}
    for layer, part in zip(layers, losses, strict=True):
        in_output = part / whole * layer.impact_share_of("output")
        if layer.quantizes_for_readers and len(layer.readers) == 1:
            # Its only reader decides how its output is rounded, and can end that alone.
            shares[layer.fqn].own -= in_output
            shares[layer.readers[0]].own += in_output
            shares[layer.readers[0]].inherited += in_output
            by_name[layer.fqn] = _without_its_output(layer)
        else:
            for reader in layer.readers:
                shares[reader].upstream += in_output / len(layer.readers)
    return {name: LayerMoves(by_name[name], x, totals, loss, library, freedom) for name, x in shares.items()}


def _without_its_output(layer: Layer) -> Layer:
    rest = 1 - layer.impact_share_of("output") or 1.0
    others = (replace(x, impact_share=x.impact_share / rest) for x in layer.evidence if x.role != "output")
    return replace(layer, readers=(), evidence=tuple(others))
