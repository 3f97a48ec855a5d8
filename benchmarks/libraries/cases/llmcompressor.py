"""4-bit weights for SmolLM2 with llm-compressor. With --fresh it is judged on other pages of the manual."""

import sys
from pydoc_data.topics import topics

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
pages = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500]


def encode(texts):
    return tokenizer(texts, return_tensors="pt", truncation=True, max_length=128).input_ids


calibration = encode(pages[::2][:8])
batches = (encode(pages[1::2][:8]) if "--fresh" in sys.argv else calibration).split(2)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
with torch.no_grad():
    expected = [model(input_ids=ids).logits for ids in batches]

# The model is 576 wide, which the groups of 128 in the W4A16 preset do not divide.
weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
recipe = QuantizationModifier(
    config_groups={"group_0": {"targets": ["Linear"], "weights": weights}},
    ignore=["lm_head"],
)
loader = torch.utils.data.DataLoader([{"input_ids": ids} for ids in calibration], batch_size=2)
oneshot(model=model, processor=tokenizer, dataset=loader, recipe=recipe)

signal, noise, divergences = 0.0, 0.0, []
with torch.no_grad():
    for ids, want in zip(batches, expected, strict=True):
        got = model(input_ids=ids).logits
        signal, noise = signal + want.square().sum(), noise + (want - got).square().sum()
        divergences.append((want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean())
print(f"output SQNR {10 * torch.log10(signal / noise):.2f} dB, KL {sum(divergences) / len(divergences):.5f}")
