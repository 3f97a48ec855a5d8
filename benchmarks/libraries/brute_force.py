"""Prints the KL divergence that each layer of a case causes alone. Nothing here comes from qdqlint."""

from __future__ import annotations

import json
import runpy
import sys
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM


def rounded_weight(quantized: nn.Module, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Whatever a library stores, a linear layer without a bias gives its weight for the identity matrix."""
    return quantized(torch.eye(like.shape[1], dtype=dtype)[None])[0].T.float().contiguous()


def losses_alone(original: nn.Module, model: nn.Module, ids: Tensor) -> dict[str, float]:
    blocks, outputs = list(original.model.layers), []
    hooks = [each.register_forward_hook(lambda _, __, output: outputs.append(output)) for each in blocks]
    want = original(ids).logits.log_softmax(-1)
    chances = want.exp()
    for hook in hooks:
        hook.remove()

    losses = {}
    for index, block in enumerate(blocks):
        for name, layer in block.named_modules(prefix=f"model.layers.{index}"):
            if isinstance(layer, nn.Linear):
                exact = layer.weight.data
                layer.weight.data = rounded_weight(model.get_submodule(name), exact, model.dtype)
                rows = zip(original(ids).logits, want, chances, strict=True)
                total = sum((p * (log_p - got.log_softmax(-1))).sum().item() for got, log_p, p in rows)
                losses[name], layer.weight.data = total / ids.numel(), exact
        # The later layers change nothing in this block.
        block.forward = partial(lambda output, *_, **__: output, outputs[index])
    return losses


@torch.no_grad()
def main() -> None:
    script = runpy.run_path(json.load(sys.stdin), run_name="__main__")
    original = AutoModelForCausalLM.from_pretrained(script["NAME"], dtype=torch.float32, use_cache=False)
    print(json.dumps(losses_alone(original.eval(), script["model"], torch.cat(list(script["batches"])))))


if __name__ == "__main__":
    main()
