"""Quantizes the weights of a small language model to 4 bits with torchao, and lets it answer a question."""

import torch
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
quantize_(model, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(64)))

question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False)
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]))

original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
with torch.no_grad():
    want, got = original(tokens).logits, model(tokens).logits
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
