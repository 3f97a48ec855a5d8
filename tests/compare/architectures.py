"""Small networks with places for every fault.

A block divides its hidden channels by `gain` in float, as a norm would, so a fault can scale them without
changing what the float model computes.
"""

from functools import partial

import torch
from torch import nn

WIDTH = 16


def ones_for(layer, channels):
    return torch.ones(channels, *[1] * (layer.weight.dim() - 2))


def channel_dim(layer):
    return -1 if isinstance(layer, nn.Linear) else 1


class Residual(nn.Module):
    def __init__(self, hidden, out):
        super().__init__()
        self.hidden, self.out = hidden(WIDTH, 2 * WIDTH), out(2 * WIDTH, WIDTH)
        self.register_buffer("gain", ones_for(self.hidden, 2 * WIDTH))

    def forward(self, x):
        return x + self.out(torch.relu(self.hidden(x)) / self.gain)


class Branches(nn.Module):
    def __init__(self, hidden, out):
        super().__init__()
        self.left, self.right, self.out = hidden(WIDTH, WIDTH), hidden(WIDTH, WIDTH), out(2 * WIDTH, WIDTH)
        self.register_buffer("gain", ones_for(self.left, 2 * WIDTH))

    def forward(self, x):
        joined = torch.cat([torch.relu(self.left(x)), torch.relu(self.right(x))], channel_dim(self.left))
        return self.out(joined / self.gain)


class Offset(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("offset", torch.ones(shape))

    def forward(self, x):
        return (x + self.offset) - self.offset


class Attention(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("mask", torch.ones(tokens, tokens))

    def forward(self, x):
        x = nn.functional.layer_norm(x, [WIDTH])
        scores = self.query(x) @ self.key(x).transpose(1, 2) / WIDTH**0.5
        return x + torch.softmax(scores + self.mask, -1) @ self.value(x)


class Head(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.boxes, self.scores = layer(WIDTH, 4), layer(WIDTH, 6)

    def forward(self, x):
        return torch.cat([self.boxes(x), self.scores(x)], channel_dim(self.boxes))


def _stack(hidden, out, offset):
    blocks = Residual(hidden, out), Offset(*offset), Branches(hidden, out), Residual(hidden, out), Head(out)
    return nn.Sequential(*blocks)


def mlp():
    return _stack(nn.Linear, nn.Linear, [WIDTH]), (256, WIDTH)


def convolutional():
    conv = partial(nn.Conv2d, kernel_size=3, padding=1)
    return _stack(conv, conv, [WIDTH, 1, 1]), (4, WIDTH, 8, 8)


def depthwise():
    hidden = partial(nn.Conv2d, kernel_size=3, padding=1, groups=WIDTH)
    return _stack(hidden, partial(nn.Conv2d, kernel_size=1), [WIDTH, 1, 1]), (4, WIDTH, 8, 8)


def transformer():
    layers = [block for _ in range(2) for block in (Attention(16), Residual(nn.Linear, nn.Linear))]
    return nn.Sequential(Offset(16, WIDTH), *layers, Head(nn.Linear)), (16, 16, WIDTH)


ARCHITECTURES = (mlp, convolutional, depthwise, transformer)


@torch.no_grad()
def draw_weights(model):
    for name, parameter in model.named_parameters():
        parameter.normal_(std=0.1 if name.endswith("bias") else parameter[0].numel() ** -0.5)
    for name, buffer in model.named_buffers():
        buffer.fill_(1) if name.endswith("gain") else buffer.normal_()
