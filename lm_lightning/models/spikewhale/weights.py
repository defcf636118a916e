"""SpikeWhale's initialisation: matrices are drawn from N(0, 0.02²)."""

import torch
from torch import nn

from lm_lightning.models.layers import FeedForward

STD = 0.02


def normal(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * STD)


def linear(inputs: int, outputs: int, std: float = STD) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


def swiglu(width: int, inner: int) -> FeedForward:
    layer = FeedForward(width, inner, gated=True)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=STD)
    return layer
