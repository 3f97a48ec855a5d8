"""Splits the output's error by the rows of a batch."""

from __future__ import annotations

import torch
from torch import Tensor

from qdqlint.report.sample import Sample

NO_ERROR = 1e-10
"""Of an output's energy. Float kernels that sum in another order differ by less."""
_MOST_PER_BATCH = 16
_BLOCK_COLUMNS = 1 << 17


class RowSums:
    """The fields of a `Sample` for each row of one batch. A tensor of another length is spread evenly."""

    def __init__(self, first_output: Tensor) -> None:
        self._rows = max(1, len(first_output)) if first_output.dim() > 1 else 1
        self._sums = torch.zeros(6, self._rows, device=first_output.device)
        self._sums[0] = 1
        self._errors: list[Tensor] = []
        """For each output, the signal and the noise of each row."""

    def add_error(self, reference: Tensor, other: Tensor) -> None:
        signal = self._energies(self._by_row(reference))
        # In blocks, since a language model's logits are its largest tensor.
        blocks = (self._by_row(each).split(_BLOCK_COLUMNS, 1) for each in (reference, other))
        errors = (self._energies(y.float() - x.float()) for x, y in zip(*blocks, strict=True))
        self._errors.append(self._spread(torch.stack([signal, torch.stack(list(errors)).sum(0)])))

    def add_predictions(self, counted: Tensor, agreeing: Tensor, divergences: Tensor | None = None) -> None:
        for field, values in enumerate((counted, agreeing, divergences), 3):
            if values is not None:
                self._sums[field] += self._spread(self._by_row(values).float().sum(1))

    def samples(self) -> list[Sample]:
        """As in the total, an output without error counts only if all are such."""
        if self._errors:
            errors = torch.stack(self._errors)
            signals, noises = errors.sum(2).unbind(1)
            is_exact = noises <= NO_ERROR * signals
            self._sums[1:3] = errors.where((~is_exact | is_exact.all())[:, None, None], 0).sum(0)
        groups = self._sums.cpu().tensor_split(min(self._rows, _MOST_PER_BATCH), dim=1)
        totals = (group.sum(1).tolist() for group in groups)
        return [Sample(round(rows), *rest) for rows, *rest in totals]

    def _energies(self, rows: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(rows.float(), dim=1)
        return norms.square()

    def _by_row(self, values: Tensor) -> Tensor:
        is_split = values.dim() and values.numel() and len(values) % self._rows == 0
        return values.reshape(self._rows, -1) if is_split else values.flatten()[None]

    def _spread(self, values: Tensor) -> Tensor:
        """With one value for each row along the last dimension."""
        spread = values.to(self._sums.device) * (values.shape[-1] / self._rows)
        return spread.expand(*values.shape[:-1], self._rows)
