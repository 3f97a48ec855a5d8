"""Tiny models, and their error as plain torch measures it."""

import torch
from torch import nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
)

torch.manual_seed(0)
TOKENS = [torch.randint(0, 128, (2, 16)) for _ in range(2)]
IMAGES = [torch.randn(4, 3, 12, 12)]


def llama(dtype=torch.float32):
    """Three channels of its attention's input are outliers."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128, hidden_size=128, intermediate_size=192, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    model = LlamaForCausalLM(config).eval()
    model.model.layers[0].input_layernorm.weight.data[:3] *= 20
    return model.to(dtype)


def mixtral():
    config = MixtralConfig(
        vocab_size=128, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, num_local_experts=4,
    )  # fmt: skip
    return MixtralForCausalLM(config).eval()


def gpt2():
    return GPT2LMHeadModel(GPT2Config(vocab_size=128, n_embd=64, n_layer=1, n_head=2)).eval()


def conv_net():
    stem = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(36, 4)).eval()


@torch.no_grad()
def run(model):
    outputs = map(model, IMAGES if isinstance(model, nn.Sequential) else TOKENS)
    return torch.cat([getattr(each, "logits", each) for each in outputs]).double()


def measure(model, quantize):
    want = run(model)
    quantize(model)
    noise = (want - run(model)).square().sum()
    print(f"output SQNR {10 * torch.log10(want.square().sum() / noise):.2f} dB")
    return model
