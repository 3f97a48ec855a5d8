"""Stock dynamic int8 for DistilBERT. With --fresh it is judged on reviews that it otherwise never sees."""

import sys

import torch
from reviews import reviews
from torch.ao.quantization import quantize_dynamic
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
quantized = quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.qint8)


def encode(texts):
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


validation = [encode(reviews(8, seed)) for seed in (range(100, 116) if "--fresh" in sys.argv else range(8))]
with torch.no_grad():
    want = torch.cat([model(**batch).logits for batch in validation])
    got = torch.cat([quantized(**batch).logits for batch in validation])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
