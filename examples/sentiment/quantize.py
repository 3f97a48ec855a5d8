"""Quantizes a DistilBERT sentiment classifier for XNNPACK with the stock int8 config, which breaks it."""

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from reviews import reviews
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LENGTH = 20

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()


def encode(texts):
    tokens = tokenizer(texts, padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt")
    # XNNPACKQuantizer turns the integers from which the model would build this mask into floats.
    mask = tokens.attention_mask.bool()[:, None, None, :].expand(-1, 1, LENGTH, -1).contiguous()
    return {"input_ids": tokens.input_ids, "attention_mask": mask}


batches = [encode(reviews(8, seed)) for seed in range(4)]

quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(torch.export.export(model, (), batches[0]).module(), quantizer)
with torch.no_grad():
    for batch in batches:
        prepared(**batch)
quantized = convert_pt2e(prepared)

with torch.no_grad():
    want = torch.cat([model(**batch).logits for batch in batches])
    got = torch.cat([quantized(**batch).logits for batch in batches])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
