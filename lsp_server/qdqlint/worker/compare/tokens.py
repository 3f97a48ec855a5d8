"""A batch as sequences of tokens: its padding, the logits among its outputs, and what they should predict."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker.compare.nesting import named_tensors
from qdqlint.worker.compare.padding import (
    IGNORED_LABEL,
    mask_among,
    mask_of_labels,
    real_part,
    without_padding,
)
from qdqlint.worker.compare.tensors import Batch, Outputs, float_outputs, is_dense

_LEAST_VOCABULARY = 16
"""A smaller table is one of token types or of classes."""
_NO_TOKENS = re.compile("mask|position|type|label|target|length")
_DECODER = ("decoder_", "tgt")
_SPAN_LOGITS = ("start_logits", "end_logits")
_INTERNALS = re.compile("hidden_state|attentions|past_key_values|router_logits")
_SAMPLED_ROWS = 16


@dataclass
class Signature:
    """What it takes to read the tokens of a model's batches."""

    parameters: Sequence[str] = ()
    """The names of its positional arguments."""
    tables: Collection[tuple[int, ...]] = ()
    """The shapes of its embeddings."""
    is_causal: bool | None = None
    """Whether each position predicts the next token. None until that is known."""

    @staticmethod
    def of(model: nn.Module) -> Signature:
        try:
            parameters = inspect.signature(model.forward).parameters.values()
        except (TypeError, ValueError):  # TorchScript's methods have no signature.
            parameters = {}.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        tables = (each for each in model.modules() if isinstance(each, nn.Embedding))
        generates = getattr(model, "can_generate", None)
        shapes = {(each.num_embeddings, each.embedding_dim) for each in tables}
        return Signature(names, shapes, True if generates and generates() else None)


class Tokens:
    """One batch, read by a model's signature. A batch of any other data has no padding and no logits."""

    def __init__(self, signature: Signature, batch: Batch) -> None:
        self._signature = signature
        inputs = _by_name(signature, batch)
        decoder = {name: inputs.pop(name) for name in list(inputs) if name.startswith(_DECODER)}
        self._labels = labels = inputs.pop("labels", None)
        self._has_decoder = bool(decoder) or "decoder_input_ids" in signature.parameters
        self._all_ids = [*_ids_among(decoder), *_ids_among(inputs)]
        self.ids = next(iter(_ids_among(decoder if self._has_decoder else inputs)), None)
        """Those at whose positions the model predicts."""

        given = mask_among(decoder if self._has_decoder else inputs)
        self._is_causal_target = not self._has_decoder and _repeats(labels, self.ids)
        if given is None and (self._has_decoder or self._is_causal_target):
            given = mask_of_labels(labels)
        self.mask = _if_padded(given)
        """The real ones of those positions, where some are padding."""
        self._encoder_mask = _if_padded(mask_among(inputs)) if self._has_decoder else self.mask

    @property
    def has_padding(self) -> bool:
        return self.mask is not None or self._encoder_mask is not None

    def real(self, tensor: Tensor) -> Tensor:
        """A layer's tensor without its padded positions."""
        masks = [each for each in (self.mask, self._encoder_mask) if each is not None]
        if len(masks) == 2 and masks[0].shape == masks[1].shape:
            # Nothing tells an encoder's tensor from a decoder's then.
            masks = [both if (both := masks[0] & masks[1]).any() else masks[0]]
        return next((part for mask in masks if (part := real_part(tensor, mask)) is not None), tensor)

    def compared(self, output: Any) -> Outputs:
        """The floating-point outputs, with −inf at the padded positions.

        A loss is left out, and so is what a language model shows of its inside.
        """
        outputs = float_outputs(output)
        outputs = {name: each for name, each in outputs.items() if not self._is_loss(name, each)} or outputs
        if any(map(_INTERNALS.search, outputs)):
            rest = {name: each for name, each in outputs.items() if not _INTERNALS.search(name)}
            outputs = rest if self.logits_among(rest) else outputs
        for name, tensor in outputs.items():
            if (mask := self._encoder_mask if "encoder" in name else self.mask) is None:
                continue
            if tensor.shape == mask.shape and any(each in name for each in _SPAN_LOGITS):
                outputs[name] = without_padding(tensor[..., None], mask)[..., 0]
            else:
                outputs[name] = without_padding(tensor, mask)
        return outputs

    def _is_loss(self, name: str, output: Tensor) -> bool:
        """A number for a whole batch of tokens or of labelled samples, or one that is called a loss."""
        is_implied = self._labels is not None or bool(self._signature.tables and self._all_ids)
        return output.numel() == 1 and ("loss" in name or (is_implied and not output.dim()))

    def logits_among(self, outputs: Mapping[str, Tensor]) -> str | None:
        """The name of the output that is logits over a vocabulary."""
        return next((name for name, each in outputs.items() if self._is_logits(name, each.detach())), None)

    def _is_logits(self, name: str, output: Tensor) -> bool:
        if output.dim() not in (2, 3) or (width := output.shape[-1]) < _LEAST_VOCABULARY:
            return False
        # A hidden state is as wide as the tables are, and may be as wide as one of them is long.
        is_named, tables = "logits" in name, self._signature.tables
        if all(rows != width for rows, _ in tables) or not (is_named or all(x != width for _, x in tables)):
            return False
        fits = any(each.max() < width for each in self._all_ids) if self._all_ids else is_named
        return fits and not _holds_probabilities(output)

    def targets(self, logits: Tensor) -> Tensor | None:
        """The token that each position of `logits` should predict, or `IGNORED_LABEL`."""
        is_causal, labels = self._signature.is_causal, self._labels
        if labels is not None and not labels.is_floating_point():
            targets = _shifted(labels) if self._is_causal_target and is_causal else labels
        elif self.ids is not None and is_causal:
            real = torch.ones_like(self.ids) if self.mask is None else self.mask
            if real.shape != self.ids.shape:
                return None
            targets = _shifted(self.ids.masked_fill(real == 0, IGNORED_LABEL))
        else:
            return None
        is_aligned = logits.shape[:-1] in (targets.shape, (targets.numel(),))
        return targets.long().to(logits.device) if is_aligned and targets.max() < logits.shape[-1] else None


def _by_name(signature: Signature, batch: Batch) -> dict[str, Tensor]:
    """A tensor in a dict goes by its key."""
    names = [*signature.parameters, *map(str, range(len(batch.args)))]
    arguments = (*zip(names, batch.args, strict=False), *batch.kwargs.items())
    found = (x for name, value in arguments for x in named_tensors(value, name))
    dense = ((path, each) for path, each in found if is_dense(each) and not each.is_quantized)
    return {path.rpartition("['")[2].removesuffix("']"): each for path, each in dense}


def _ids_among(inputs: Mapping[str, Tensor]) -> list[Tensor]:
    integers = (each for name, each in inputs.items() if not _NO_TOKENS.search(name))
    return [x for x in integers if x.dtype in (torch.int32, torch.int64) and x.dim() in (1, 2) and x.numel()]


def _repeats(labels: Tensor | None, ids: Tensor | None) -> bool:
    """transformers takes the tokens themselves as the labels of a causal model, and shifts them."""
    if labels is None or ids is None or labels.shape != ids.shape:
        return False
    return bool(((labels == ids) | (labels == IGNORED_LABEL)).all())


def _if_padded(mask: Tensor | None) -> Tensor | None:
    return None if mask is None or mask.all() else mask


def _shifted(tokens: Tensor) -> Tensor:
    return nn.functional.pad(tokens[..., 1:], (0, 1), value=IGNORED_LABEL)


def _holds_probabilities(output: Tensor) -> bool:
    rows = output[..., -1:, :].flatten(0, -2)[:_SAMPLED_ROWS].float()
    return bool(((rows.amin(1) >= 0) & ((rows.sum(1) - 1).abs() < 0.02)).any())
