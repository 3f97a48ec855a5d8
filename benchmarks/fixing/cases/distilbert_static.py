"""Static int8 for DistilBERT. With --fresh it is judged on reviews that it otherwise never sees."""

import sys

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from reviews import reviews
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = AutoModelForSequenceClassification.from_pretrained(NAME)

    def forward(self, ids, mask):
        return self.bert(ids, mask).logits


def encode(texts):
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=20, return_tensors="pt")
    # Given as the attention takes it: XNNPACKQuantizer breaks the integer arithmetic that would expand it.
    return tokens.input_ids, tokens.attention_mask.bool()[:, None, None, :]


calibration = [encode(reviews(8, seed)) for seed in range(4)]
validation = [
    encode(reviews(8, seed)) for seed in (range(100, 116) if "--fresh" in sys.argv else range(4, 12))
]

model = Classifier().eval()
with torch.no_grad():
    want = torch.cat([model(*batch) for batch in validation])

quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(torch.export.export(model, calibration[0]).module(), quantizer)
with torch.no_grad():
    for batch in calibration:
        prepared(*batch)
quantized = convert_pt2e(prepared)

with torch.no_grad():
    got = torch.cat([quantized(*batch) for batch in validation])
print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
