"""Language models: a generation as one teacher-forced batch, and their logits as the output."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from qdqlint.worker import capture
from qdqlint.worker.capture import calls
from qdqlint.worker.compare.autocast import Autocast
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Signature, Tokens
from qdqlint.worker.flows.wrapping import attempt, call_paused, wrap_optional


def wrap_generate(library: ModuleType) -> None:
    wrap_optional(library, "GenerationMixin.generate", _generating)


def _generating(run: capture.Listener, real: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not calls.wants_call(model):
        return real(model, *args, **kwargs)
    result = call_paused(real, model, *args, **kwargs)  # Its steps share a cache, so none can be replayed.
    prompt = args[0] if args else kwargs.get("inputs")
    if batch := attempt(run, _teacher_forced, model, prompt, kwargs, result):
        calls.report_call(model, replace(batch, autocast=Autocast.now()))
    return result


def _teacher_forced(model: Any, prompt: Tensor | None, options: Mapping[str, Any], result: Any) -> Batch:
    """One forward pass that gives the logits of every step that `generate` took."""
    accepted = inspect.signature(model.forward).parameters
    kwargs = {name: each for name, each in options.items() if name in accepted and isinstance(each, Tensor)}
    if prompt is not None:
        kwargs[model.main_input_name] = prompt
    sequences = getattr(result, "sequences", result)
    samples = len(next(iter(kwargs.values()), sequences))
    sequences = sequences[:: max(1, len(sequences) // samples)]  # The best of each prompt's beams.
    config = options.get("generation_config") or model.generation_config
    ends = options.get("eos_token_id", config.eos_token_id)
    if model.config.is_encoder_decoder:
        encoded = {"encoder_outputs": options["encoder_outputs"]} if options.get("encoder_outputs") else {}
        if "decoder_attention_mask" in accepted:
            kwargs["decoder_attention_mask"] = _until_the_end(sequences[:, 1:], ends)
        return Batch((), {**kwargs, **encoded, "decoder_input_ids": sequences[:, :-1]}).cloned()
    if "inputs_embeds" in kwargs:  # The result then lacks the prompt, so only that can be replayed.
        kwargs.pop("input_ids", None)
        return Batch((), kwargs).cloned()

    start = kwargs.get("input_ids", sequences[:, :1])
    mask = kwargs.get("attention_mask", torch.ones_like(start)).to(sequences)
    mask = torch.cat([mask, _until_the_end(sequences[:, start.shape[1] :], ends)], 1)
    kwargs = {name: value for name, value in kwargs.items() if value.shape != start.shape}
    if "position_ids" in accepted and not mask[:, 0].all():
        kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return Batch((), {**kwargs, "input_ids": sequences, "attention_mask": mask}).cloned()


def _until_the_end(generated: Tensor, ends: Any) -> Tensor:
    """An attention mask without the padding that follows each sequence's last token."""
    is_end = torch.isin(
        generated, torch.as_tensor([] if ends is None else ends, device=generated.device)
    ).long()
    return (is_end.cumsum(1) == is_end).long()


def replayable(batch: Batch) -> Batch | None:
    """The batch without its cache, which the call has changed. None for a step that needs the cache."""
    cache, tokens = batch.kwargs.get("past_key_values"), next(iter(batch.args), batch.kwargs.get("input_ids"))
    if not hasattr(cache, "get_seq_length"):
        return batch
    if not isinstance(tokens, Tensor) or cache.get_seq_length() > tokens.shape[-1]:  # type: ignore[union-attr]
        return None
    return replace(batch, kwargs={**batch.kwargs, "past_key_values": None})


def compared_output(output: Any, batch: Batch, signature: Signature) -> Any:
    """A language model's logits alone, without its cache and hidden states. Any other output as it is."""
    tokens = Tokens(signature, batch)
    outputs = tokens.compared(output)
    name = tokens.logits_among(outputs)
    return {"next_token_logits": outputs[name]} if name and outputs[name].dim() == 3 else output
