"""SmolLM2 loaded in 4 bits, evaluated on Python's own manual. With --fresh it is judged on other pages."""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
pages = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text) > 1500]
chosen = pages[1::2][:8] if "--fresh" in sys.argv else pages[::2][:8]
batches = tokenizer(chosen, return_tensors="pt", truncation=True, max_length=64).input_ids.split(2)

original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
with torch.no_grad():
    wanted = [original(ids).logits for ids in batches]
del original

config = BitsAndBytesConfig(load_in_4bit=True)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, quantization_config=config)

signal, noise, divergences = 0.0, 0.0, []
with torch.no_grad():
    for ids, want in zip(batches, wanted, strict=True):
        got = model(ids).logits
        signal, noise = signal + want.square().sum(), noise + (want - got).square().sum()
        divergences.append((want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean())
print(f"output SQNR {10 * torch.log10(signal / noise):.2f} dB, KL {sum(divergences) / len(divergences):.5f}")
