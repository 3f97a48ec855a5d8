"""ModelOpt's choice between int4 and int8 for the layers of `smollm2_int4`. Runs in .tools/llm."""

from __future__ import annotations

import json
import sys
import time
from pydoc_data.topics import topics
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.nn.modules.tensor_quantizer import register_quant_backend
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GRID = "torchao-symmetric"


def _round_as_torchao(weight: Tensor, quantizer: TensorQuantizer) -> Tensor:
    """torchao divides the largest magnitude by 7.5 for int4, where ModelOpt's own grid takes 7."""
    limit = 2 ** (quantizer.num_bits - 1)
    scale = quantizer.amax / (limit - 0.5)
    return (weight.detach() * (1 / scale)).round_().clamp_(-limit, limit - 1).mul_(scale)


def _format(effective_bits: float, **weights: object) -> dict[str, Any]:
    """`effective_bits` counts the scales, which ModelOpt would otherwise take to be free."""
    entries = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*weight_quantizer", "cfg": {**weights, "backend": _GRID}},
    ]
    return {"quant_cfg": entries, "algorithm": "max", "effective_bits": effective_bits}


def search(model: nn.Module, batches: list[Tensor], method: str, bits: float) -> dict[str, Any]:
    register_quant_backend(_GRID, _round_as_torchao)
    weights = [each.weight for each in model.model.modules() if isinstance(each, nn.Linear)]
    mean_width = sum(each.numel() for each in weights) / sum(map(len, weights))
    formats = [
        (_format(4 + 32 / 32, num_bits=4, block_sizes={-1: 32}), "int4"),
        (_format(8 + 32 / mean_width, num_bits=8, axis=0), "int8"),
    ]
    if method == "gradient":
        steps = {
            "forward_step": lambda model, ids: model(ids, labels=ids),
            "loss_func": lambda out, _: out.loss,
        }
    else:
        steps = {"forward_step": lambda model, ids: model(ids).logits}
    _, state = mtq.auto_quantize(
        model,
        {"effective_bits": bits, "cost": {"excluded_module_name_patterns": ["*lm_head*"]}},
        formats,
        batches,
        disabled_layers="*lm_head*",
        num_calib_steps=1,  # The range of a weight needs no data.
        num_score_steps=len(batches),
        method=method,
        module_search_spaces=[
            {"module_name_patterns": ["*_proj"], "quantization_formats": formats, "allow_no_quant": False}
        ],
        **steps,
    )
    return state


def int8_layers(state: dict[str, Any], bits: float) -> list[str]:
    """Solves for another size from the same scores."""
    entries = mtq.get_auto_quantize_config(state, {"effective_bits": bits}, algorithm="max")["quant_cfg"]
    chosen = (each for each in entries if each.get("cfg", {}).get("num_bits") == 8)
    return [each["quantizer_name"].removesuffix(".weight_quantizer") for each in chosen]


def main() -> None:
    request = json.load(sys.stdin)
    pages = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500]
    tokens = AutoTokenizer.from_pretrained(NAME)(
        pages[::2][:16], return_tensors="pt", truncation=True, max_length=128
    )
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False).eval()
    state = search(model, list(tokens.input_ids.split(2)), request["method"], request["bits"][0])
    times = {"wall_s": time.time() - request["started_at"], "cpu_s": time.process_time()}
    print(json.dumps({"times": times, "int8_layers": [int8_layers(state, each) for each in request["bits"]]}))


if __name__ == "__main__":
    main()
