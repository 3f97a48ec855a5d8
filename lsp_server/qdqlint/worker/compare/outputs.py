"""The model's outputs: their error in total, one by one, and slice by slice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qdqlint.report import Output, WipedSlices
from qdqlint.report.figures import sqnr_db
from qdqlint.worker.compare.devices import in_float64
from qdqlint.worker.compare.masks import masked_positions
from qdqlint.worker.compare.statistics import ErrorSums

NEXT_TOKEN_LOGITS = "next_token_logits"
"""The key under which a model pair gives a language model's logits."""
_LOGITS_AT_ONCE = 1 << 20
_WIPED_DB = 6.0
"""An error of half the signal's size."""
_GOOD_TOTAL_DB = 15.0
_FEWEST_VALUES = 16
_LEAST_DENSITY = 0.1
_SPREAD_RATIO = 16.0
"""A slice is a quantity of its own kind if it varies this much less than the one that varies most."""


def counted_positions(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For the outputs that have masked positions, the other ones."""
    masks = ((name, masked_positions(output)) for name, output in outputs.items())
    return {name: ~masked for name, masked in masks if masked is not None}


def total_noise(reference: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> float:
    sums = OutputSums(slices=False)
    sums.add(reference, other)
    return sums.total.noise


class _NextTokens:
    """How far a language model's next-token distribution is from the float model's."""

    def __init__(self) -> None:
        self.positions = self.agreeing = 0
        self.divergence = 0.0

    def add(self, reference: Tensor, other: Tensor) -> None:
        tokens = max(1, _LOGITS_AT_ONCE // reference.shape[-1])
        chunks = (logits.detach().flatten(0, -2).split(tokens) for logits in (reference, other))
        counts = []
        for x, y in zip(*chunks, strict=True):
            p, q = (in_float64(logits).log_softmax(1) for logits in (x, y))
            unpadded = x.isfinite().any(1).to(p.device)
            agreeing = unpadded & (p.argmax(1) == q.argmax(1))
            divergence = (p.exp() * (p - q)).where(p.isfinite(), 0).sum()
            counts.append(torch.stack([unpadded.sum(), agreeing.sum(), divergence]))
        self._add(*torch.stack(counts).sum(0).tolist())

    def _add(self, positions: float, agreeing: float, divergence: float) -> None:
        self.positions += int(positions)
        self.agreeing += int(agreeing)
        self.divergence += divergence

    def merge(self, other: _NextTokens) -> None:
        self._add(other.positions, other.agreeing, other.divergence)


class OutputSums:
    """The error of the model's outputs over the batches so far. `slices` also looks for wiped parts."""

    def __init__(self, slices: bool = True) -> None:
        self._by_slice = slices
        self._parts: dict[str, ErrorSums] = defaultdict(ErrorSums)
        self._slices: dict[tuple[str, int], Tensor | None] = {}
        self._agreeing = self._classified = 0
        self._tokens = _NextTokens()
        self.masked: set[str] = set()
        self.mismatched: set[str] = set()

    def add(self, reference: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> None:
        counted = counted_positions(reference)
        for index, (name, x) in enumerate(reference.items()):
            y = other.get(name)
            if y is None or y.shape != x.shape:
                self.mismatched.add(name)
                continue
            x = x.detach()
            if index == 0 and x.dim() == 2 and x.shape[1] > 1:
                has_classes = x.isfinite().any(1)
                self._agreeing += int((has_classes & (x.argmax(1) == y.argmax(1))).sum())
                self._classified += int(has_classes.sum())
            self._parts[name].add(x, y, may_hold_masks=name in counted)
            if self._by_slice and name == f"output[{NEXT_TOKEN_LOGITS!r}]":
                self._tokens.add(x, y)
            if name in counted:
                self.masked.add(name)
                x, y = x.where(counted[name], 0), y.where(counted[name], 0)
            if self._by_slice:
                self._add_slices(name, x.float(), y.float())

    def _add_slices(self, name: str, x: Tensor, y: Tensor) -> None:
        if x.dim() < 2:
            return
        # One term at a time: a language model's logits are its largest tensor.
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
        self._tokens.merge(other._tokens)
        self.masked |= other.masked
        self.mismatched |= other.mismatched

    def comparable(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: output for name, output in outputs.items() if name not in self.mismatched}

    @property
    def total(self) -> ErrorSums:
        total = ErrorSums()
        for name, sums in self._parts.items():
            if name not in self.mismatched:
                total.merge(sums)
        return total

    def output(self) -> Output:
        errors = {name: sums.error() for name, sums in self._parts.items() if name not in self.mismatched}
        tokens = self._tokens
        return Output(
            self.total.error(),
            {name: error for name, error in errors.items() if error},
            top1_agreement=self._agreeing / self._classified if self._classified else None,
            kl_divergence=tokens.divergence / tokens.positions if tokens.positions else None,
            next_token_agreement=tokens.agreeing / tokens.positions if tokens.positions else None,
        )

    def wiped(self) -> list[WipedSlices]:
        """The parts that are lost behind a good total: at most one set of slices for each output."""
        output = self.output()
        if output.sqnr_db is None or output.sqnr_db < _GOOD_TOTAL_DB:
            return []
        wiped = {
            name: WipedSlices(name, None, (), error.sqnr_db)
            for name, error in output.parts.items()
            if error.sqnr_db < _WIPED_DB and self._parts[name].signal > 0
        }
        for (name, dim), sums in self._slices.items():
            if name in wiped or name in self.mismatched or sums is None:
                continue
            nonzero, first_moment, signal, noise, count = sums
            variance = signal / count - (first_moment / count).square()
            lost = noise > signal * 10 ** (-_WIPED_DB / 10)
            # Beside slices of its own kind, one that is mostly zero or happens to be small is no loss.
            lost &= variance * _SPREAD_RATIO**2 < variance.max()
            if (lost & (nonzero >= _FEWEST_VALUES) & (nonzero >= _LEAST_DENSITY * count)).any():
                decibels = sqnr_db(signal[lost].sum().item(), noise[lost].sum().item())
                wiped[name] = WipedSlices(name, dim, tuple(lost.nonzero().flatten().tolist()), decibels)
        return list(wiped.values())


def _slice_sums(term: Tensor, dims: list[int]) -> list[Tensor]:
    return [term.sum([other for other in range(term.dim()) if other != dim]) for dim in dims]


def positions_of(wiped: WipedSlices, output: Tensor) -> Tensor:
    """The lost positions that are not masked."""
    positions = torch.full_like(output, wiped.dim is None, dtype=torch.bool)
    if wiped.dim is not None:
        positions.index_fill_(wiped.dim, torch.tensor(wiped.indices, device=output.device), True)
    masked = masked_positions(output)
    return positions if masked is None else positions & ~masked
