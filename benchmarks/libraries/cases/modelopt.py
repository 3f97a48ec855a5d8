"""4-bit weights for SmolLM2, evaluated on Python's own manual. With --fresh it is judged on other pages.

Under this file's name it would import itself, so the benchmark runs a copy.
"""

import sys
from pydoc_data.topics import topics

import modelopt.torch.quantization as mtq
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
pages = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500]


def encode(texts):
    return tokenizer(texts, return_tensors="pt", truncation=True, max_length=64).input_ids.split(2)


def calibrate(model):
    for ids in encode(pages[::2][8:12]):
        model(ids)


batches = encode(pages[1::2][:8] if "--fresh" in sys.argv else pages[::2][:8])
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
with torch.no_grad():
    wanted = [model(ids).logits for ids in batches]
model = mtq.quantize(model, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, calibrate)

signal, noise, divergences = 0.0, 0.0, []
with torch.no_grad():
    for ids, want in zip(batches, wanted, strict=True):
        got = model(ids).logits
        signal, noise = signal + want.square().sum(), noise + (want - got).square().sum()
        divergences.append((want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean())
print(f"output SQNR {10 * torch.log10(signal / noise):.2f} dB, KL {sum(divergences) / len(divergences):.5f}")
