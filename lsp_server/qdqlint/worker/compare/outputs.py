"""The model's outputs: their error in total, one by one, and slice by slice."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qdqlint.report import Output, WipedSlices
from qdqlint.report.figures import sqnr_db
from qdqlint.report.fingerprint import Fingerprint
from qdqlint.report.output import Loss
from qdqlint.report.sample import Sample
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.masks import masked_positions
from qdqlint.worker.compare.predictions import LARGE_VOCABULARY, PredictionSums
from qdqlint.worker.compare.samples import NO_ERROR, RowSums
from qdqlint.worker.compare.statistics import ErrorSums, sampled
from qdqlint.worker.compare.tokens import Tokens

_PROJECTIONS = 4
_FINGERPRINTED_VALUES = 4096
WIPED_DB = 6.0
"""An error of half the signal's size."""
_FEWEST_VALUES = 16
_LEAST_DENSITY = 0.1
_SPREAD_RATIO = 16.0
"""A slice is a quantity of its own kind if it varies this much less than the one that varies most."""


def counted_positions(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For the outputs that have masked positions, the other ones."""
    masks = ((name, masked_positions(output)) for name, output in outputs.items())
    return {name: ~masked for name, masked in masks if masked is not None}


def _may_be_class_scores(output: Tensor) -> bool:
    """Not normalized embeddings. Sure probabilities have unit length too, but none is negative."""
    if output.dim() != 2 or output.shape[1] < 2:
        return False
    lengths = output.float().norm(dim=1)
    tolerance = 1e-4 if output.element_size() > 2 else 1e-2
    return not bool(((lengths - 1).abs() < tolerance).all() & (output < 0).any())


def total_noise(reference: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> float:
    sums = OutputSums(detailed=False)
    sums.add(reference, other)
    return sums.total.noise


class OutputSums:
    """The error of the model's outputs over the batches so far.

    `detailed` adds the slices and the fingerprint of the reference.
    """

    def __init__(self, detailed: bool = True) -> None:
        self._is_detailed = detailed
        self._parts: dict[str, ErrorSums] = defaultdict(ErrorSums)
        self._slices: dict[tuple[str, int], Tensor | None] = {}
        self._agreeing = self._classified = 0
        self._batches = 0
        self.predictions = PredictionSums()
        self.has_padding = False
        self._fingerprint = in_float64([0] * (_PROJECTIONS + 1))
        self.masked: set[str] = set()
        self.mismatched: set[str] = set()

    def add(
        self, reference: Mapping[str, Tensor], other: Mapping[str, Tensor], tokens: Tokens | None = None
    ) -> list[Sample]:
        """The outputs are those that `tokens.compared` gives. With `tokens`, predictions are compared too."""
        counted, logits = counted_positions(reference), tokens and tokens.logits_among(reference)
        rows = RowSums(next(iter(reference.values()))) if self._is_detailed and reference else None
        self._batches += 1
        self.has_padding |= bool(tokens and tokens.has_padding)
        for index, (name, x) in enumerate(reference.items()):
            x, y = x.detach(), other.get(name)
            if self._is_detailed:
                self._fingerprint += _fingerprint_sums(x)
            if y is None or y.shape != x.shape:
                self.mismatched.add(name)
                continue
            y = y.to(x.device)  # The script may have moved the model between two stages.
            if index == 0 and _may_be_class_scores(x):
                has_classes = x.isfinite().any(1)
                agreeing = has_classes & (x.argmax(1) == y.argmax(1))
                self._agreeing += int(agreeing.sum())
                self._classified += int(has_classes.sum())
                if rows and name != logits:
                    rows.add_predictions(has_classes, agreeing)
            self._parts[name].add(x, y, may_hold_masks=name in counted)
            if tokens and name == logits:
                by_position = self.predictions.add(x, y, tokens.targets(x))
                if rows:
                    rows.add_predictions(*by_position)
            if name in counted:
                self.masked.add(name)
                x, y = x.where(counted[name], 0), y.where(counted[name], 0)
            # A large vocabulary's logits are all of one kind, and KL divergence tells what they lose.
            if self._is_detailed and x.dim() > 1 and not (name == logits and x.shape[-1] >= LARGE_VOCABULARY):
                self._add_slices(name, x.float(), y.float())
            if rows:
                rows.add_error(x, y)
        return rows.samples() if rows else []

    def _add_slices(self, name: str, x: Tensor, y: Tensor) -> None:
        # One term at a time: an output may be the model's largest tensor.
        terms: tuple[Callable[[], Tensor], ...] = (
            lambda: (x != 0).float(),
            lambda: x,
            x.square,
            lambda: (y - x).square_(),
        )
        dims = list(dict.fromkeys((1, x.dim() - 1)))
        by_term = [_slice_sums(term(), dims) for term in terms]
        for dim, sums in zip(dims, zip(*by_term, strict=True), strict=True):
            count = torch.full_like(sums[0], x.numel() // x.shape[dim])
            self._merge_slices((name, dim), in_float64(torch.stack([*sums, count]).cpu()))

    def _merge_slices(self, key: tuple[str, int], sums: Tensor | None) -> None:
        if key not in self._slices:
            self._slices[key] = sums
        elif (before := self._slices[key]) is not None:
            # A dimension whose size varies, such as a sequence's, has no slices to speak of.
            self._slices[key] = before + sums if sums is not None and before.shape == sums.shape else None

    def merge(self, other: OutputSums) -> None:
        for name, part in other._parts.items():
            self._parts[name].merge(part)
        for key, sums in other._slices.items():
            self._merge_slices(key, sums)
        self._agreeing += other._agreeing
        self._classified += other._classified
        self._batches += other._batches
        self.predictions.merge(other.predictions)
        self.has_padding |= other.has_padding
        self._fingerprint += other._fingerprint
        self.masked |= other.masked
        self.mismatched |= other.mismatched

    def comparable(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: output for name, output in outputs.items() if name not in self.mismatched}

    @property
    def total(self) -> ErrorSums:
        """An output without error, such as a constant or an input passed on, would only flatter the rest."""
        total, parts = ErrorSums(), [x for name, x in self._parts.items() if name not in self.mismatched]
        for sums in [x for x in parts if not x.noise <= NO_ERROR * x.signal] or parts:
            total.merge(sums)
        return total

    @property
    def loss(self) -> Loss:
        is_language_model = self.predictions.positions and self.predictions.batches == self._batches
        return "kl" if is_language_model else "squared-error"

    def output(self) -> Output:
        errors = {name: sums.error() for name, sums in self._parts.items() if name not in self.mismatched}
        output = Output(
            self.total.error(),
            {name: error for name, error in errors.items() if error},
            top1_agreement=self._agreeing / self._classified if self._classified else None,
            loss=self.loss,
            is_void=bool(self.masked) and not self.total.count,
        )
        return dataclasses.replace(self.predictions.attach(output), wiped=self._wiped(output))

    def fingerprint(self) -> Fingerprint:
        *projections, energy = self._fingerprint.tolist()
        return Fingerprint(tuple(projections), math.sqrt(energy))

    def _wiped(self, output: Output) -> tuple[WipedSlices, ...]:
        """The parts that are lost behind a good total: at most one set of slices for each output."""
        if not output.has_a_good_total:
            return ()
        wiped = {
            name: WipedSlices(name, None, (), error.sqnr_db)
            for name, error in output.parts.items()
            if error.sqnr_db < WIPED_DB and self._parts[name].signal > 0
        }
        for (name, dim), sums in self._slices.items():
            if name in wiped or name in self.mismatched or sums is None:
                continue
            nonzero, first_moment, signal, noise, count = sums
            variance = signal / count - (first_moment / count).square()
            lost = noise > signal * 10 ** (-WIPED_DB / 10)
            # Beside slices of its own kind, one that is mostly zero or happens to be small is no loss.
            lost &= variance * _SPREAD_RATIO**2 < variance.max()
            if (lost & (nonzero >= _FEWEST_VALUES) & (nonzero >= _LEAST_DENSITY * count)).any():
                decibels = sqnr_db(signal[lost].sum().item(), noise[lost].sum().item())
                wiped[name] = WipedSlices(name, dim, tuple(lost.nonzero().flatten().tolist()), decibels)
        return tuple(wiped.values())


def _fingerprint_sums(output: Tensor) -> Tensor:
    """The projections, then the energy. They add up, so the order and the rank of a batch do not matter."""
    values = in_float64(sampled(output.flatten(), output.numel() // _FINGERPRINTED_VALUES + 1).cpu())
    if (masked := masked_positions(values)) is not None:  # Beside a mask, no other change would show.
        values = values.masked_fill(masked, 0)
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (_PROJECTIONS, len(values)), generator=generator, device="cpu") * 2 - 1
    return torch.cat([(signs * values).sum(1), values.square().sum()[None]])


def _slice_sums(term: Tensor, dims: list[int]) -> list[Tensor]:
    return [term.sum([other for other in range(term.dim()) if other != dim]) for dim in dims]


def positions_of(wiped: WipedSlices, output: Tensor) -> Tensor:
    """The lost positions that are not masked."""
    positions = torch.full_like(output, wiped.dim is None, dtype=torch.bool)
    if wiped.dim is not None:
        positions.index_fill_(wiped.dim, torch.tensor(wiped.indices, device=output.device), True)
    masked = masked_positions(output)
    return positions if masked is None else positions & ~masked
